"""Indexing with fixed shapes. The batch axis stays an axis, so that it can be sharded."""

import torch
from torch import Tensor

from tpu_detection.backend import constant, is_static, is_xla


def positions(count: int, like: Tensor) -> Tensor:
    """0 to count - 1 as int32, on `like`'s device."""
    return torch.arange(count, dtype=torch.int32, device=like.device)


def take(values: Tensor, index: Tensor) -> Tensor:
    """values: [B, N, ...]. index: [B, R]. Returns [B, R, ...].

    Not `torch.gather`, which moves single elements and which torch_xla lowers differently on a TPU.
    """
    if is_xla(values.device):
        from tpu_detection.backend.xla.row_gather import RowGather

        return RowGather.apply(values, index)
    return values[torch.arange(len(values), device=index.device)[:, None], index.long()]


def look_up(table: Tensor, index: Tensor) -> Tensor:
    """`take` for a short table [B, G] and many indices [B, N]. A TPU compares far faster than it gathers."""
    return pick(table[:, None], index) if is_static(table.device) else take(table, index)


def pick(values: Tensor, index: Tensor) -> Tensor:
    """values: [..., N]. index: [...]. Returns [...].

    Compares and sums, which for a short axis is cheaper on a TPU than a gather and the scatter of its gradient.
    """
    chosen = positions(values.shape[-1], index) == index[..., None]
    return torch.where(chosen, values, constant(0, values)).sum(-1, dtype=values.dtype)
