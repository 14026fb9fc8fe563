"""Collectives that compile and carry gradients. On one rank each is the identity.

`torch.distributed` is asked, not Accelerate, which reports one process under DeepSpeed on CPUs.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import UserError
from .kernels.pairwise import gather_rows

T = TypeVar("T")

OWN_ROWS_FROM = 8192  # with fewer, computing all rows takes less time than the collective that sharing them needs


class _Company:
    alone = False


def count() -> int:
    """The world size."""
    return dist.get_world_size() if dist.is_initialized() and not _Company.alone else 1


def index() -> int:
    return dist.get_rank() if count() > 1 else 0


@contextmanager
def alone(is_alone: bool = True) -> Iterator[None]:
    """Within the block, each rank computes as if it were the only one."""
    before, _Company.alone = _Company.alone, is_alone
    try:
        yield
    finally:
        _Company.alone = before


def index_on(x: Tensor) -> Tensor:
    """This rank's index as a tensor beside `x`, so that all ranks compile the same graph."""
    return _index(x.detach())


def mean(x: Tensor) -> Tensor:
    """The mean of every rank's `x`."""
    return _mean(x, count()) if count() > 1 else x


def whole_batch(rows: Tensor) -> Tensor:
    """All-gather: from this rank's (n, ...) to every rank's rows, (world size * n, ...), in rank order.

    Gradients flow back, on the understanding that all ranks go on to compute the same loss from the result.
    """
    return _gather(rows, count()) if count() > 1 else rows


def over_all_pairs(loss: Callable[..., Tensor], *rows: Tensor, **options: Any) -> Tensor:
    """A pairwise loss of `onward.kernels` over the global batch, from this rank's rows."""
    if count() > 1 and count() * len(rows[0]) >= OWN_ROWS_FROM:
        return loss(*rows, **options, group=dist.group.WORLD)
    return loss(*map(whole_batch, rows), **options)


def largest(value: int) -> int:
    """The largest of every rank's `value`, agreed among the hosts without waiting for any device."""
    if count() == 1:
        return value
    tensor = torch.tensor(int(value))
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_hosts())
    return int(tensor)


def from_each(value: T) -> list[T]:
    """Every rank's `value`, in rank order."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value, group=_hosts())
    return values


def copy_from_first(tensors: Iterable[Tensor]) -> None:
    if count() > 1:
        for tensor in tensors:
            dist.broadcast(tensor, 0)


def connect_hosts() -> None:
    """Before any rank can fail: ranks notice a broken connection, but would wait half an hour for one to be made."""
    if count() > 1:
        _hosts()


@cache
def _hosts() -> Any:
    return dist.new_group(backend="gloo")


@cache
def group_names() -> tuple[str, str]:
    """Of two process groups that span all ranks. The collectives of one do not queue behind those of the other."""
    other: Any = dist.new_group()
    return dist.distributed_c10d._get_default_group().group_name, other.group_name


def on_first(action: Callable[[], T]) -> T:
    """Run `action` on rank 0 alone. Every rank gets its result, or its `UserError`."""
    if count() == 1:
        return action()
    outcome: list[Any] = [None]
    if index() == 0:
        try:
            outcome[0] = action()
        except UserError as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome, group=_hosts())
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


@contextmanager
def errors_told_once() -> Iterator[None]:
    """Leave each message to the first rank that meets it. This is no collective, as the others may never meet it."""
    try:
        yield
    except UserError as error:
        if count() > 1:
            with suppress(dist.DistError):  # the store's host has gone
                error.told_by_another_rank = dist.distributed_c10d._get_default_store().add(f"onward: {error}", 1) > 1
        raise


def leave() -> None:
    if dist.is_initialized():
        _hosts.cache_clear()
        group_names.cache_clear()
        dist.destroy_process_group()


# The compile cache's key holds a graph's arguments, and nothing that a fake or a backward formula looks up. So the
# world size is an argument, and the rank is read only inside an operator, at run time. Rename an operator whose
# formulas change, or users' caches will go on serving the old ones.


@torch.library.custom_op("onward::all_reduce_mean", mutates_args=())
def _mean(x: Tensor, world_size: int) -> Tensor:
    share = x.contiguous() / world_size
    dist.all_reduce(share)
    return share


@torch.library.custom_op("onward::all_gather_rows", mutates_args=())
def _gather(rows: Tensor, world_size: int) -> Tensor:
    return gather_rows(rows, dist.distributed_c10d._get_default_group())


@torch.library.custom_op("onward::own_rows_summed", mutates_args=())
def _own_rows_summed(gradient: Tensor, world_size: int) -> Tensor:
    # All ranks hold the same gradient, so summing it over ranks needs no communication.
    return gradient.chunk(world_size)[dist.get_rank()].contiguous() * world_size


@torch.library.custom_op("onward::rank_index", mutates_args=())
def _index(x: Tensor) -> Tensor:
    return x.new_full((), dist.get_rank(), dtype=torch.int64)


def _keep_world_size(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
    ctx.world_size = inputs[1]


_mean.register_fake(lambda x, _: x.new_empty(x.shape))
_gather.register_fake(lambda rows, world_size: rows.new_empty(world_size * rows.shape[0], *rows.shape[1:]))
_own_rows_summed.register_fake(lambda rows, world_size: rows.new_empty(rows.shape[0] // world_size, *rows.shape[1:]))
_index.register_fake(lambda x: x.new_empty((), dtype=torch.int64))
_mean.register_autograd(lambda ctx, grad: (_mean(grad, ctx.world_size), None), setup_context=_keep_world_size)
_gather.register_autograd(
    lambda ctx, grad: (_own_rows_summed(grad, ctx.world_size), None), setup_context=_keep_world_size
)
