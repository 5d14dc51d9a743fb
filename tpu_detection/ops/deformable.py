"""Multi-scale deformable attention: each query mixes a few points that it samples from each feature map."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend import constant, is_static
from tpu_detection.core.canvas import Size
from tpu_detection.errors import InputError
from tpu_detection.ops.select import positions


def deformable_attention(
    values: Tensor, sizes: Sequence[Size], locations: Tensor, weights: Tensor, points: Sequence[int]
) -> Tensor:
    """Return the weighted sum of bilinear samples, [B, Q, heads x C]. Samples outside the maps are zero.

    values: [B, cells, heads, C], the maps' cells one after another, row by row.
    sizes: each map's height and width.
    locations: [B, Q, heads, P, 2] of x and y, as fractions of the map.
    weights: [B, Q, heads, P].
    points: how many of the P points lie on each map.
    """
    cells = [height * width for height, width in sizes]
    if len(points) != len(sizes) or sum(cells) != values.shape[1] or locations.shape[3:] != (sum(points), 2):
        raise InputError(
            f"values {list(values.shape)} and locations {list(locations.shape)} do not fit the sizes {list(sizes)} and "
            f"the points {list(points)}. Pass [B, cells, heads, C] and [B, Q, heads, points, 2]."
        )
    mix = _by_matmul if is_static(values.device) else _by_sampling
    maps = values.transpose(1, 2).split(cells, 2)
    by_map = (each.float().transpose(1, 2).split(list(points), 3) for each in (locations, weights))
    mixed = [mix(*each) for each in zip(maps, sizes, *by_map, strict=True)]
    return sum(mixed[1:], mixed[0]).transpose(1, 2).flatten(2)


def _by_matmul(values: Tensor, size: Size, locations: Tensor, weights: Tensor) -> Tensor:
    """Spread each query's points into a weight for every cell, and multiply. A TPU gathers and scatters slowly."""
    rows = _axis_weights(locations[..., 1], size[0]) * weights[..., None]
    columns = _axis_weights(locations[..., 0], size[1])
    spread = [
        row[..., None] * column[..., None, :] for row, column in zip(rows.unbind(3), columns.unbind(3), strict=True)
    ]
    return sum(spread[1:], spread[0]).flatten(3).to(values.dtype) @ values


def _axis_weights(fractions: Tensor, length: int) -> Tensor:
    """Return bilinear weights [..., length]. At a cell's centre the right-hand slope counts, as in `grid_sample`."""
    apart = (fractions * length - 0.5)[..., None] - positions(length, fractions).float()
    zero, one = constant(0, apart), constant(1, apart)
    return torch.where((apart >= -one) & (apart < one), 1 - torch.where(apart >= zero, apart, -apart), zero)


def _by_sampling(values: Tensor, size: Size, locations: Tensor, weights: Tensor) -> Tensor:
    maps = values.flatten(0, 1).transpose(1, 2).unflatten(2, size).float()
    samples = F.grid_sample(maps, 2 * locations.flatten(0, 1) - 1, align_corners=False)
    return (samples * weights.flatten(0, 1)[:, None]).sum(3).transpose(1, 2).unflatten(0, values.shape[:2])
