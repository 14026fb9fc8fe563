"""The choice between the plain step, which DDP also takes, and ZeRO's."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from ..methods.base import Method
from ..methods.phase import Phase
from ..runtime.hardware import Hardware
from ..storage.checkpoint import OptimizerState
from .step import Step, in_phase


@contextmanager
def prepared_step(
    method: Method, phase: Phase, hardware: Hardware, resumed: OptimizerState | None = None
) -> Iterator[Step]:
    """The engine lives for one phase, so between phases the model's weights are plain tensors that may be edited."""
    kind = Step
    if hardware.deepspeed:
        from .zero import ZeroStep  # DeepSpeed is optional

        kind = ZeroStep
    with in_phase(method, phase), closing(kind(method, phase, hardware, resumed or {})) as step:
        yield step
