"""Where and how a run computes: the device, the engine that Accelerate was launched with, and the precision."""

from contextlib import AbstractContextManager, nullcontext

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import parse_flag_from_env
from torch import nn

from . import ranks
from .errors import UserError
from .recipe import Train

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Hardware:
    def __init__(self, train: Train) -> None:
        # With no GPU, only `cpu=True` joins launched processes into one group; DeepSpeed does that by itself.
        cpu = not torch.cuda.is_available() and not parse_flag_from_env("ACCELERATE_USE_DEEPSPEED")
        # The recipe, not the launcher, decides precision, compilation and the batch.
        self.accelerator = Accelerator(cpu=cpu, mixed_precision="no", dynamo_backend="no")
        self.accelerator.gradient_accumulation_steps = 1
        self.device = self.accelerator.device
        self.deepspeed = self.accelerator.distributed_type == DistributedType.DEEPSPEED
        on_gpu = self.device.type == "cuda"
        self.precision = self.native_precision() if train.precision == "auto" else train.precision
        self.dtype = DTYPES[self.precision]
        compiles = on_gpu if train.compile == "auto" else train.compile
        self.compiler = {False: None, True: "inductor", "aot_eager": "aot_eager"}[compiles]
        self.cuda_graph = train.cuda_graph and on_gpu and self.accelerator.distributed_type == DistributedType.NO
        if self.deepspeed:
            self.configure_deepspeed(train)
        torch.backends.cudnn.benchmark = True

    def native_precision(self) -> str:
        if self.device.type == "cpu":
            capabilities = torch.cpu.get_capabilities()
            return "bf16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "fp32"
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16"
        return "fp32" if self.deepspeed else "fp16"

    def configure_deepspeed(self, train: Train) -> None:
        config = self.accelerator.deepspeed_plugin.deepspeed_config
        zero = config.get("zero_optimization", {})
        if zero.get("stage") == 3:
            raise UserError("ZeRO stage 3 is not supported: launch with --zero_stage 1 or 2")
        if zero.get("offload_optimizer", {}).get("device", "none") != "none":
            raise UserError("DeepSpeed's optimiser offloading would replace SGD with Adam: launch without it")
        if train.optimizer == "lars":
            raise UserError("LARS needs each layer's norm, and ZeRO flattens the layers: launch with DDP instead")
        if self.precision == "fp16":
            raise UserError("fp16 under DeepSpeed would go without loss scaling: set train.precision to bf16 or fp32")
        config.update(
            gradient_clipping=0,  # Accelerate would make it 1
            gradient_accumulation_steps=1,
            train_micro_batch_size_per_gpu=1,  # only counted, as the batches are ours
            train_batch_size=ranks.count(),
        )

    def place(self, model: nn.Module) -> None:
        model.to(self.device)
        if not self.deepspeed:  # which flattens parameters in their logical order
            model.to(memory_format=torch.channels_last)

    def autocast(self) -> AbstractContextManager:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    def describe(self) -> dict[str, object]:
        on_gpu = self.device.type == "cuda"
        return {
            "device": torch.cuda.get_device_name(self.device) if on_gpu else f"CPU, {torch.get_num_threads()} threads",
            "ranks": ranks.count(),
            "engine": "deepspeed" if self.deepspeed else "ddp" if ranks.count() > 1 else "single",
            "precision": self.precision,
            "compiler": self.compiler,
            "cuda_graph": self.cuda_graph,
        }
