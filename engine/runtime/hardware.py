"""Where and how a run computes: the device, the engine that Accelerate was launched with, and the precision."""

import os
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec

import torch
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.utils import parse_flag_from_env
from torch import nn

from .. import ranks
from ..errors import UserError
from ..recipe import Train
from . import candidates
from .network import choose_gloo_interface
from .turns import is_taking_turns

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MOST_GRAPHS = 10_000
ZERO_BUCKET_VALUES = 2**24  # DeepSpeed's default would set 2 GB aside


def join_ranks() -> bool:
    """Join the other processes of the launch, if there are any. Returns Accelerate's `cpu` flag."""
    deepspeed = parse_flag_from_env("ACCELERATE_USE_DEEPSPEED")
    if deepspeed and not (find_spec("deepspeed") and find_spec("transformers")):
        raise UserError("this launch needs DeepSpeed: install Onward with its [deepspeed] extra, or launch with DDP")
    if any(parse_flag_from_env(f"ACCELERATE_USE_{engine}") for engine in ("FSDP", "MEGATRON_LM")):
        raise UserError("Onward runs under DDP or DeepSpeed, not FSDP or Megatron-LM: see the configs in launch/")
    # With no GPU, only `cpu=True` joins launched processes into one group; DeepSpeed does that by itself.
    cpu = not torch.cuda.is_available() and not deepspeed
    choose_gloo_interface()
    PartialState(cpu)
    if (launched := int(os.environ.get("WORLD_SIZE", 1))) > ranks.count():
        raise UserError(
            f"WORLD_SIZE is {launched}, but this process has joined no others, so each would train a copy of its own: "
            "start them with `accelerate launch` or `torchrun`"
        )
    ranks.connect_hosts()
    return cpu


class Hardware:
    def __init__(self, train: Train) -> None:
        # The recipe, not the launcher, decides precision, compilation and the batch.
        self.accelerator = Accelerator(cpu=join_ranks(), mixed_precision="no", dynamo_backend="no")
        self.accelerator.gradient_accumulation_steps = 1
        self.device = self.accelerator.device
        self.deepspeed = self.accelerator.distributed_type == DistributedType.DEEPSPEED
        on_gpu = self.device.type == "cuda"
        self.precision = self.native_precision() if train.precision == "auto" else train.precision
        self.dtype = DTYPES[self.precision]
        compiles = on_gpu if train.compile == "auto" else train.compile
        self.compiler = {False: None, True: "inductor", "aot_eager": "aot_eager"}[compiles]
        self.may_capture = train.cuda_graph and on_gpu
        self.zero_stage = self.configure_deepspeed() if self.deepspeed else 0
        if self.compiler and ranks.count() > 1:
            torch._dynamo.config.optimize_ddp = False  # it would cut the graph at each of DDP's buckets
        if self.compiler:  # a network that grows has a graph for each task
            torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = MOST_GRAPHS
            # So that a graph which is compiled ahead, and never run, still reaches the cache.
            torch._functorch.config.force_non_lazy_backward_lowering = True
        self.threads_cut_to: int | None = None
        self.card = candidates.Card(self.device, self.dtype, ranks.count())
        self.tries_candidates = train.candidates == "auto" and on_gpu and self.compiler == "inductor"
        self.candidates: list[str] = [] if train.candidates == "auto" else [*filter(self.suits, train.candidates)]
        self.take_candidates()
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = self.precision != "fp32"  # PyTorch would round fp32 convolutions

    @property
    def cuda_graph(self) -> bool:
        is_alone = self.accelerator.distributed_type == DistributedType.NO
        return self.may_capture and (is_alone or candidates.JOINT in self.candidates)

    def suits(self, candidate: str) -> bool:
        """Whether it can act in this run."""
        match candidate:
            case "overlapped_collectives":
                return self.compiler == "inductor" and ranks.count() > 1 and not self.deepspeed
            case "merged_launches":  # it reorders kernels, which several ranks must not do each in their own way
                return self.compiler == "inductor" and ranks.count() == 1
            case "interleaved_runs":
                return is_taking_turns()
            case "views_ahead":  # its one side stream would tie interleaved runs together
                return self.device.type == "cuda" and not is_taking_turns()
        return self.compiler is not None

    def take_candidates(self) -> None:
        if self.tries_candidates:
            self.candidates = [*filter(self.suits, candidates.accepted_everywhere(self.card))]
        candidates.use(self.candidates)

    def native_precision(self) -> str:
        if self.device.type == "cpu":
            capabilities = torch.cpu.get_capabilities()
            return "bf16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "fp32"
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16"
        return "fp32" if self.deepspeed else "fp16"

    def configure_deepspeed(self) -> int:
        """Take out of the launcher's settings whatever would change the experiment. Returns the ZeRO stage."""
        config = self.accelerator.deepspeed_plugin.deepspeed_config
        zero = config.get("zero_optimization", {})
        if zero.get("stage") not in (1, 2, 3):
            raise UserError("DeepSpeed without ZeRO is DDP: launch with --zero_stage 1, 2 or 3, or without DeepSpeed")
        if any(zero.get(key, {}).get("device", "none") != "none" for key in ("offload_optimizer", "offload_param")):
            raise UserError("DeepSpeed's offloading needs an optimiser of its own: launch without offloading")
        if sections := [key for key in ("optimizer", "scheduler") if key in config]:
            raise UserError(f"the recipe sets the {' and '.join(sections)}: take that out of the DeepSpeed config")
        if self.precision == "fp16":
            raise UserError("fp16 under DeepSpeed would go without loss scaling: set train.precision to bf16 or fp32")
        config.update(
            {section: {"enabled": False} for section in ("fp16", "bf16", "torch_autocast")},  # weights stay fp32
            gradient_clipping=0,  # Accelerate would make it 1
            gradient_accumulation_steps=1,
            train_micro_batch_size_per_gpu=1,  # only counted, as the batches are ours
            train_batch_size=ranks.count(),
        )
        if zero.get("reduce_bucket_size", "auto") == "auto":
            zero["reduce_bucket_size"] = ZERO_BUCKET_VALUES
        # `ZeroStep` gathers all weights with one collective, where DeepSpeed would use one for each small tensor.
        zero.update(stage3_param_persistence_threshold=0, stage3_prefetch_bucket_size=0)
        if (
            zero["stage"] < 3
        ):  # a head's one-element scale would misalign all later weights, for kernels that are cached
            zero["parameter_alignment"] = True
        return zero["stage"]

    def place(self, model: nn.Module) -> None:
        model.to(self.device)
        if not self.deepspeed:  # which flattens parameters in their logical order
            for layer in model.modules():
                if isinstance(layer, nn.Conv2d):
                    layer.to(memory_format=torch.channels_last)

    def autocast(self) -> AbstractContextManager:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    def describe(self) -> dict[str, object]:
        on_gpu = self.device.type == "cuda"
        return {
            "device": torch.cuda.get_device_name(self.device) if on_gpu else f"CPU, {torch.get_num_threads()} threads",
            "ranks": ranks.count(),
            "engine": f"zero{self.zero_stage}" if self.deepspeed else "ddp" if ranks.count() > 1 else "single",
            "precision": self.precision,
            "compiler": self.compiler,
            "cuda_graph": self.cuda_graph,
            "candidates": self.candidates,
            **({"threads_cut_to": self.threads_cut_to} if self.threads_cut_to else {}),
        }
