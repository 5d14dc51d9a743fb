"""Exact selection with fixed shapes. The batch axis stays an axis, so that it can be sharded."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend import constant


def positions(count: int, like: Tensor) -> Tensor:
    """0 to count - 1 as int32, on `like`'s device."""
    return torch.arange(count, dtype=torch.int32, device=like.device)


def take(values: Tensor, index: Tensor) -> Tensor:
    """values: [B, N, ...]. index: [B, R]. Returns [B, R, ...].

    Not `torch.gather`, which moves single elements and which torch_xla lowers differently on a TPU.
    """
    return values[positions(len(values), index)[:, None], index]


def pick(values: Tensor, index: Tensor) -> Tensor:
    """values: [..., N]. index: [...]. Returns [...].

    Compares and sums, which for a short axis is cheaper on a TPU than a gather and the scatter of its gradient.
    """
    chosen = positions(values.shape[-1], index) == index[..., None]
    return torch.where(chosen, values, constant(0, values)).sum(-1, dtype=values.dtype)


def top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The min(k, N) largest of values [B, N], best first, and their int32 indices. Ties go to the lower index.

    `torch.topk` breaks ties differently on each device, so this sorts. A long row is cut into blocks first: its
    k largest values lie in the k blocks with the largest maxima, and two short sorts cost less than a long one.
    """
    count = values.shape[1]
    block = 2 ** round(math.log2(max(count / max(k, 1), 1)) / 2)
    if block < 4:
        values, index = values.sort(dim=1, descending=True, stable=True)
        return values[:, :k], index[:, :k].int()

    blocks = F.pad(values, (0, -count % block), value=-math.inf).unflatten(1, (-1, block))
    best_blocks = top_k(blocks.amax(2), k)[1].sort(dim=1).values
    values, index = top_k(take(blocks, best_blocks).flatten(1), k)
    return values, take(best_blocks, torch.div(index, block, rounding_mode="trunc")) * block + index % block
