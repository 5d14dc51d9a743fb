"""Sums over the whole batch, where each of several processes holds a part of it.

Each process computes losses whose mean over the processes is the whole batch's, and the gradients are averaged. In one
process, and under torch_xla's SPMD, a tensor already has all rows, so nothing here does anything.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpu_detection.errors import InputError


class Peers(NamedTuple):
    group: str
    """The name of the process group."""
    size: int
    own: Tensor
    """This process's rank, of shape [1]. It is a tensor so that all processes compile the same program."""

    def reduced(self, tensor: Tensor, reduction: str = "sum") -> Tensor:
        """All-reduce a tensor with functional collectives, which a traced program can hold."""
        ops = torch.ops._c10d_functional
        with reporting_lost_peers(torch.distributed.DistError if tensor.device.type != "cpu" else RuntimeError):
            return ops.wait_tensor(ops.all_reduce(tensor.contiguous(), reduction, self.group))

    def means(self, tensors: Sequence[Tensor], *, joined: bool) -> list[Tensor]:
        """Average tensors over the processes, as one buffer if `joined`. A compiler joins them itself, with no copy."""
        if not joined:
            return [self.reduced(each) / self.size for each in tensors]
        means = self.reduced(torch.cat([each.flatten() for each in tensors])) / self.size
        parts = means.split([each.numel() for each in tensors])
        return [part.view(each.shape).to(each.dtype) for part, each in zip(parts, tensors, strict=True)]


class PeerLost(InputError):
    """Another process of the job has failed. The process that raises this is not at fault."""


@contextmanager
def reporting_lost_peers(kind: type[Exception] = RuntimeError) -> Iterator[None]:
    """Turn a broken connection, raised as `kind`, into PeerLost. gloo raises a plain RuntimeError for one."""
    try:
        yield
    except kind as error:
        raise PeerLost(
            "Another process of this job has stopped, and its log says why. Run the same command again on all hosts."
        ) from error


_current: list[Peers | None] = [None]


@contextmanager
def among(peers: Peers | None) -> Iterator[None]:
    """Tell the ops that the batch is split by rows among these processes."""
    _current.append(peers)
    try:
        yield
    finally:
        _current.pop()


def has_peers() -> bool:
    return _current[-1] is not None


def process_count() -> int:
    return 1 if _current[-1] is None else _current[-1].size


def batch_sum(tensor: Tensor) -> Tensor:
    """Add up a tensor over the processes that share the batch, with its gradient. The shape stays the same.

    Sum over your own images first, as in `batch_sum(losses.sum())`. In a single process this returns `tensor`.
    """
    return tensor if _current[-1] is None else _Sum.apply(tensor, _current[-1])


def batch_max(tensor: Tensor) -> Tensor:
    return tensor if _current[-1] is None else _current[-1].reduced(tensor, "max")


def batch_count(counted: Tensor) -> Tensor:
    """Return the divisor that turns a summed loss into its mean over the counted elements of the whole batch.

    counted: booleans or weights of any shape. In one process the result is `counted.sum().clamp(min=1)`. Where each
    chip has its own process, it is that count over all processes, divided by their number.
    """
    total = batch_sum(counted.float().sum()).clamp(min=1)
    return total / process_count() if has_peers() else total


def of_each_process(tensor: Tensor) -> Tensor:
    """Stack the tensors of all processes along a new first axis, differentiably."""
    if (peers := _current[-1]) is None:
        return tensor[None]
    is_own = torch.arange(peers.size, device=tensor.device) == peers.own
    return batch_sum(torch.where(is_own.view(-1, *[1] * tensor.dim()), tensor, 0))


def own_rows(whole: Tensor) -> Tensor:
    """Return this process's rows of a tensor that has the rows of all processes."""
    peers = _current[-1]
    return whole if peers is None else whole.unflatten(0, (peers.size, -1)).index_select(0, peers.own)[0]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, peers: Peers) -> Tensor:
        ctx.peers = peers
        return peers.reduced(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.peers.reduced(gradient), None
