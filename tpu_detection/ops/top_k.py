"""Exact top-k that breaks ties alike on every device, which `torch.topk` does not.

For a TPU it selects by counting. A TPU sorts slowly, and its compiler spends many seconds on every sort.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend import is_static
from tpu_detection.ops.division import floor_divide
from tpu_detection.ops.select import look_up, pick, positions, running_count, take
from tpu_detection.ops.top_mask import top_mask

_MOST_RANKED = 2560
"""Up to this many values are ordered by comparing every pair."""
_BLOCK = 128
_MOST_COUNTED = _MOST_RANKED * _BLOCK
"""Up to this many are selected at once, at a cost that grows with the square of their blocks."""
_MOST_IN_ONNX = 3840
"""TensorRT refuses a TopK with a larger K."""


def top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the min(k, N) largest of values [B, N], best first, and int32 indices. Ties go to the lower index."""
    if torch.onnx.is_in_onnx_export():
        return _top_k_in_rounds(values, k)
    k = min(k, values.shape[1])
    if is_static(values.device) and values.dtype == torch.float32 and 0 < k <= _MOST_RANKED:
        return top_k_by_counting(values, k)
    return _top_k_by_sorting(values, k)


def top_k_by_counting(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Select without sorting. NaN counts as infinity, and is returned as infinity."""
    values = torch.where(values == values, values, math.inf)
    if values.shape[1] <= _MOST_RANKED:
        return _ordered(values, positions(values.shape[1], values)[None], k)
    if values.shape[1] > max(_MOST_COUNTED, 2 * k * _BLOCK):
        return _from_best_blocks(values, k)
    chosen = top_mask(values, values.new_full((len(values),), k, dtype=torch.int32))
    return _ordered(*_compacted(torch.where(chosen, values, math.nan), k), k)


def _from_best_blocks(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Select from the k blocks with the largest maxima, which must hold the k largest values."""
    blocks = F.pad(values, (0, -values.shape[1] % _BLOCK), value=-math.inf).unflatten(1, (-1, _BLOCK))
    best = top_k_by_counting(blocks.amax(2), k)[1]
    best = _ordered(-best.float(), best, k)[1]  # In their first order again, which decides ties.
    found, index = top_k_by_counting(take(blocks, best).flatten(1), k)
    block = floor_divide(index, _BLOCK)
    return found, look_up(best, block) * _BLOCK + index - block * _BLOCK


def _top_k_by_sorting(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, index = values.sort(dim=1, descending=True, stable=True)
    return values[:, :k], index[:, :k].int()


def _top_k_in_rounds(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Select with ONNX's TopK, which gives a tie to the lower index. Each K is a constant, even if N is symbolic."""
    count = values.shape[1]
    left = values.clamp(min=torch.finfo(values.dtype).min)  # This keeps -inf for what must not be taken.
    if isinstance(count, torch.SymInt):
        left = F.pad(left, (0, k), value=-math.inf)
    else:
        k = min(k, count)
    rounds = [torch.topk(left, min(k, _MOST_IN_ONNX))[1]]
    for done in range(_MOST_IN_ONNX, k, _MOST_IN_ONNX):
        left = left.scatter(1, rounds[-1], -math.inf)
        rounds.append(torch.topk(left, min(k - done, _MOST_IN_ONNX))[1])
    index = torch.cat(rounds, 1)[:, : torch.sym_min(k, count)]
    return values.gather(1, index), index.int()


def _ordered(values: Tensor, index: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the k largest values, best first, and their `index`. A value's rank is the number that beat it."""
    place = positions(values.shape[1], values)
    rival, own = values[:, :, None], values[:, None]
    rank = ((rival > own) | ((rival == own) & (place[:, None] < place))).sum(1, dtype=torch.int32)
    lands = rank[:, :, None] == positions(k, values)
    return torch.where(lands, rival, 0).sum(1), torch.where(lands, index[:, :, None], 0).sum(1, dtype=torch.int32)


def _compacted(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return each row's k values that are not NaN, and their indices. It finds each one's block, then its place."""
    blocks = F.pad(values, (0, -values.shape[1] % _BLOCK), value=math.nan).unflatten(1, (-1, _BLOCK))
    totals = _running_totals((blocks == blocks).sum(2, dtype=torch.int32))
    slot = positions(k, values)
    passed = totals[:, :, None] <= slot  # [B, blocks, k]
    block = passed.sum(1, dtype=torch.int32)
    remaining = slot - torch.where(passed, totals[:, :, None], 0).amax(1)
    own = take(blocks, block)
    place = (running_count(own == own) <= remaining[:, :, None]).sum(2, dtype=torch.int32)
    return pick(own, place), block * _BLOCK + place


def _running_totals(counts: Tensor) -> Tensor:
    place = positions(counts.shape[1], counts)
    return torch.where(place[:, None] <= place, counts[:, :, None], 0).sum(1, dtype=torch.int32)
