"""Indexing with fixed shapes. The batch axis stays an axis, so that it can be sharded."""

from typing import Any

import torch
from torch import Tensor

from tpu_detection.backend import constant, front_end_of, is_static
from tpu_detection.backend.kernels.selection import gather_rows, scatter_rows


def positions(count: int, like: Tensor) -> Tensor:
    """Return 0 to count - 1 as int32, on `like`'s device."""
    return torch.arange(count, dtype=torch.int32, device=like.device)


def running_count(flags: Tensor) -> Tensor:
    """Return the cumulative number of set flags along the last axis, as int32."""
    return front_end_of(flags.device).running_count(flags)


def take(values: Tensor, index: Tensor) -> Tensor:
    """Return `values[b, index[b]]` for each image b, with a gradient for `values`.

    values: [B, N, ...]. index: [B, R] integers from 0 to N - 1. Returns [B, R, ...].

    Use it in place of `torch.gather`, which moves single elements and which torch_xla lowers differently on a TPU, and
    of plain indexing, which copies a sharded batch to every chip.
    """
    if is_static(values.device):
        return _RowGather.apply(values, index)
    return values[torch.arange(len(values), device=index.device)[:, None], index.long()]


class _RowGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = tuple(values.shape)
        return front_end_of(values.device).run(gather_rows, values, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return front_end_of(gradient.device).run(scatter_rows, gradient, *ctx.saved_tensors, shape=ctx.shape), None


def look_up(table: Tensor, index: Tensor) -> Tensor:
    """Do what `take` does for a short table [B, G] and many indices [B, N]. A TPU compares faster than it gathers."""
    return pick(table[:, None], index) if is_static(table.device) else take(table, index)


def pick(values: Tensor, index: Tensor) -> Tensor:
    """Return the element of the last axis of `values` that `index` names, such as the logit of each label.

    values: [..., N]. index: [...] integers. Returns [...], with 0 where an index is out of range.

    It compares and sums, which for a short axis is cheaper on a TPU than a gather and the scatter of its gradient.
    """
    chosen = positions(values.shape[-1], index) == index[..., None]
    return torch.where(chosen, values, constant(0, values)).sum(-1, dtype=values.dtype)
