"""Exact top-k that breaks ties alike on every device, which `torch.topk` does not.

On XLA it selects by counting. A TPU sorts slowly, and its compiler spends many seconds on every sort.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend import is_xla
from tpu_detection.ops.select import pick, positions, take

_MOST_RANKED = 2560
"""Up to this many values are ordered by comparing every pair."""
_BLOCK = 128


def top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The min(k, N) largest of values [B, N], best first, and their int32 indices. Ties go to the lower index."""
    k = min(k, values.shape[1])
    if is_xla(values.device) and values.dtype == torch.float32 and 0 < k <= _MOST_RANKED:
        return top_k_by_counting(values, k)
    return _top_k_by_sorting(values, k)


def top_k_by_counting(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """NaN counts, and comes back, as infinity."""
    values = torch.where(values == values, values, math.inf)
    if values.shape[1] <= _MOST_RANKED:
        return _ordered(values, positions(values.shape[1], values)[None], k)
    return _ordered(*_compacted(torch.where(_top_mask(values, k), values, math.nan), k), k)


def _top_k_by_sorting(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, index = values.sort(dim=1, descending=True, stable=True)
    return values[:, :k], index[:, :k].int()


def _ordered(values: Tensor, index: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """A value's rank is the number of values that beat it."""
    place = positions(values.shape[1], values)
    rival, own = values[:, :, None], values[:, None]
    rank = ((rival > own) | ((rival == own) & (place[:, None] < place))).sum(1, dtype=torch.int32)
    lands = rank[:, :, None] == positions(k, values)
    return torch.where(lands, rival, 0).sum(1), torch.where(lands, index[:, :, None], 0).sum(1, dtype=torch.int32)


def _compacted(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k values of each row that are not NaN, and their indices: first each one's block, then its place there."""
    blocks = F.pad(values, (0, -values.shape[1] % _BLOCK), value=math.nan).unflatten(1, (-1, _BLOCK))
    totals = _running_totals((blocks == blocks).sum(2, dtype=torch.int32))
    slot = positions(k, values)
    passed = totals[:, :, None] <= slot  # [B, blocks, k]
    block = passed.sum(1, dtype=torch.int32)
    remaining = slot - torch.where(passed, totals[:, :, None], 0).amax(1)
    own = take(blocks, block)
    place = ((own == own).int().cumsum(2, dtype=torch.int32) <= remaining[:, :, None]).sum(2, dtype=torch.int32)
    return pick(own, place), block * _BLOCK + place


def _running_totals(counts: Tensor) -> Tensor:
    place = positions(counts.shape[1], counts)
    return torch.where(place[:, None] <= place, counts[:, :, None], 0).sum(1, dtype=torch.int32)


@torch.library.custom_op("tpu_detection::top_mask", mutates_args=())
def _top_mask(values: Tensor, k: int) -> Tensor:
    return torch.zeros_like(values, dtype=torch.bool).scatter(1, _top_k_by_sorting(values, k)[1].long(), True)


@_top_mask.register_fake
def _(values: Tensor, k: int) -> Tensor:
    return torch.empty_like(values, dtype=torch.bool)


@_top_mask.register_kernel("xla")
def _(values: Tensor, k: int) -> Tensor:
    from tpu_detection.backend.xla.selection_loops import top_mask

    return top_mask(values, k=k)
