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


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def index() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def mean(x: Tensor) -> Tensor:
    """The mean of every rank's `x`."""
    return _mean(x) if count() > 1 else x


def whole_batch(rows: Tensor) -> Tensor:
    """Every rank's rows, in rank order, for a loss that all ranks then compute alike."""
    return _gather(rows) if count() > 1 else rows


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
        dist.destroy_process_group()


@torch.library.custom_op("onward::mean_over_ranks", mutates_args=())
def _mean(x: Tensor) -> Tensor:
    share = x.contiguous() / count()
    dist.all_reduce(share)
    return share


@torch.library.custom_op("onward::gather_over_ranks", mutates_args=())
def _gather(rows: Tensor) -> Tensor:
    return gather_rows(rows, dist.distributed_c10d._get_default_group())


_mean.register_fake(lambda x: x.new_empty(x.shape))
_mean.register_autograd(lambda _, gradient: _mean(gradient))
_gather.register_fake(lambda rows: rows.new_empty(count() * rows.shape[0], *rows.shape[1:]))
# All ranks hold the same gradient, so summing it over ranks needs no communication.
_gather.register_autograd(lambda _, gradient: gradient.chunk(count())[index()] * count())
