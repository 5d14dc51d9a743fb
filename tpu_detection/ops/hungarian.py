"""Exact Hungarian matching of queries to padded objects, on the device."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend import constant, front_end_of
from tpu_detection.backend.kernels.assignment import hungarian_assign
from tpu_detection.errors import InputError
from tpu_detection.ops.select import positions

_LARGEST_COST = 1e25
"""Sums of larger costs could overflow float32."""


class Matches(NamedTuple):
    objects: Tensor
    """[..., Q] int32: each query's object, and 0 where it has none."""
    matched: Tensor
    """[..., Q] bool."""


def hungarian_match(costs: Tensor, valid: Tensor | None = None) -> Matches:
    """Pair objects and queries one to one at the least total cost, as `scipy.optimize.linear_sum_assignment` does.

    costs: [..., G, Q], for G object slots and Q queries. They are compared in float32.
    valid: [..., G] bool, or a shape that broadcasts to it. The other slots may hold anything.

    Every object gets a query, or with more objects than queries every query an object. A pair whose cost is NaN,
    infinite or beyond 1e25 in size is used only where that cannot be avoided.
    """
    if not isinstance(costs, Tensor) or not (valid is None or isinstance(valid, Tensor)):
        raise InputError("costs and valid must be tensors. Convert them with torch.as_tensor.")
    if costs.dim() < 2 or (valid is not None and (valid.dtype != torch.bool or valid.shape[-1:] != costs.shape[-2:-1])):
        given = "" if valid is None else f" and valid is {list(valid.shape)} of {valid.dtype}"
        raise InputError(f"costs is {list(costs.shape)}{given}. Pass [..., objects, queries], and bool [..., objects].")
    *batch, slots, queries = costs.shape
    if costs.numel() == 0:
        none = costs.new_zeros(*batch, queries, dtype=torch.int32)
        return Matches(none, none.bool())
    valid = costs.new_ones(slots, dtype=torch.bool) if valid is None else valid
    valid = valid.expand(*batch, slots).reshape(-1, slots)
    table = _finite_table(costs.detach().float().reshape(-1, slots, queries), valid)
    owner = assign(table, *_first_claims(table, valid))[:, :queries].reshape(*batch, queries)
    matched = owner < constant(slots, owner)
    return Matches(torch.where(matched, owner, constant(0, owner)), matched)


def _finite_table(costs: Tensor, valid: Tensor) -> Tensor:
    """Return finite costs [M, G, N], with N >= G. Each object beyond the queries opens a spare column."""
    slots, queries = costs.shape[1:]
    usable = (costs.abs() <= constant(_LARGEST_COST, costs)) & valid[:, :, None]
    largest = torch.where(usable, costs.abs(), constant(0, costs)).amax((1, 2), keepdim=True)
    count = valid.sum(1, dtype=torch.int32)[:, None, None]
    costs = torch.where(usable, costs, (2 * largest + 1) * count.float())
    if slots <= queries:
        return costs
    is_open = positions(slots - queries, count) + queries < count
    spare = torch.where(is_open, constant(0, costs), constant(math.inf, costs))
    return torch.cat([costs, spare.expand(-1, slots, -1)], 2)


def _first_claims(costs: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Let each row claim its cheapest column. The first claim wins, which settles most rows of a trained model."""
    slots, count = costs.shape[1:]
    rows, columns = positions(slots, costs)[:, None], positions(count, costs)
    none = constant(count, columns)
    cheapest = torch.where(costs <= costs.amin(2, keepdim=True), columns, none).amin(2, keepdim=True)
    owner = torch.where((cheapest == columns) & valid[:, :, None], rows, none).amin(1)
    waiting = valid & ~(owner[:, None] == rows).any(2)
    return F.pad(waiting, (0, count - slots)), owner


@torch.library.custom_op("tpu_detection::assign", mutates_args=())
def assign(costs: Tensor, waiting: Tensor, owner: Tensor) -> Tensor:
    """Complete `owner` with the `waiting` rows. On a TPU that is a while loop, and elsewhere a loop in Python."""
    return front_end_of(costs.device).run(hungarian_assign, costs, waiting, owner.clone())


@assign.register_fake
def _(costs: Tensor, waiting: Tensor, owner: Tensor) -> Tensor:
    return torch.empty_like(owner)
