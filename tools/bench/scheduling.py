"""The kernels that Inductor would launch for a loss on an H100, found with no GPU.

The loss is traced on the CPU. Its forward and backward graphs are then moved to a stand-in card, and taken through
Inductor's own lowering and fusion, up to but without generating code.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import BackendCompilerFailed
from torch._guards import detect_fake_mode
from torch._inductor.compile_fx import partition_fn, view_to_reshape
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import post_grad_passes
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import NopKernelSchedulerNode, Scheduler
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import GraphModule
from torch.utils._pytree import tree_map_only

from ...training.forward import inductor_options

CARD = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
)


class Kernel(NamedTuple):
    operator: str  # empty for one that Inductor generates
    bytes_moved: int


class Partitioned(Exception):
    """Nothing is to be run."""


def kernels_of(loss: Callable[..., Any], *arguments: Any) -> list[Kernel]:
    found: list[Kernel] = []

    def partition(joint: GraphModule, inputs: Any, **options: Any) -> None:
        graphs = partition_fn(joint, inputs, **options)
        with unset_fake_temporarily(), stand_in_card():
            found.extend(kernel for graph in graphs for kernel in scheduled(graph))
        raise Partitioned

    backend = aot_autograd(
        fw_compiler=lambda graph, _: graph,
        partition_fn=partition,
        decompositions=select_decomp_table(),
        keep_inference_input_mutations=True,
    )
    torch.compiler.reset()
    with torch._inductor.config.patch(inductor_options()), suppress(Partitioned):
        try:
            torch.compile(loss, backend=backend, fullgraph=True, dynamic=False)(*arguments)
        except BackendCompilerFailed as failure:
            raise failure.inner_exception from None
    return found


@contextmanager
def stand_in_card() -> Iterator[None]:
    answers = {
        "torch.cuda.get_device_properties": H100,
        "torch._dynamo.device_interface.CudaInterface.get_device_properties": H100,
        "torch._dynamo.device_interface.CudaInterface.Worker.get_device_properties": H100,
        "torch.cuda.get_device_capability": (H100.major, H100.minor),
        "torch.cuda.current_device": 0,
        "torch._inductor.scheduler.has_triton": True,
        "torch._C._conv_determine_backend_memory_format": torch.channels_last,  # as cuDNN does for our weights
    }
    with ExitStack() as patches:
        for name, answer in answers.items():
            patches.enter_context(mock.patch(name, return_value=answer))
        yield


def scheduled(module: GraphModule) -> list[Kernel]:
    inputs = moved_to_card(module)
    mode = detect_fake_mode(inputs)
    view_to_reshape(module)
    with V.set_fake_mode(mode):
        post_grad_passes(module, is_inference=False)
        graph = GraphLowering(module, inputs, shape_env=mode.shape_env if mode else None)
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]), DebugContext():
            graph.run(*inputs)
            graph.init_wrapper_code()
            nodes = [node for node in Scheduler(graph.operations).nodes if not isinstance(node, NopKernelSchedulerNode)]
            # An extern node without an operator only picks one of another's results.
            operators = [getattr(node.node, "op_overload", None) if node.is_extern() else "" for node in nodes]
            return [
                Kernel(str(operator), node.get_read_write_buffers_sizes())
                for node, operator in zip(nodes, operators, strict=True)
                if operator is not None
            ]


def moved_to_card(module: GraphModule) -> list[Tensor]:
    """Returns the inputs, among which the constants now are."""
    graph = module.graph

    def moved(tensor: FakeTensor) -> FakeTensor:
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return FakeTensor(tensor.fake_mode, meta, CARD)

    for node in [*graph.nodes]:
        if "device" in node.kwargs:
            node.update_kwarg("device", CARD)
        if "val" in node.meta:
            node.meta["val"] = tree_map_only(FakeTensor, moved, node.meta["val"])
        if node.op == "get_attr":
            with graph.inserting_before(next(iter(graph.nodes))):
                node.replace_all_uses_with(graph.placeholder(f"constant{node.name}"), propagate_meta=True)
            graph.erase_node(node)
    module.recompile()
    return [node.meta["val"] for node in graph.find_nodes(op="placeholder")]
