"""Multi-scale deformable attention: each query mixes a few points that it samples from each feature map."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend import constant, front_end_of, is_static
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
    front_end_of(values.device).allow_backward(values.device)
    mix = _ByMatmul.apply if is_static(values.device) else _by_sampling
    maps = values.transpose(1, 2).split(cells, 2)
    by_map = (each.float().transpose(1, 2).split(list(points), 3) for each in (locations, weights))
    mixed = [mix(*each) for each in zip(maps, sizes, *by_map, strict=True)]
    return sum(mixed[1:], mixed[0]).transpose(1, 2).flatten(2)


class _ByMatmul(torch.autograd.Function):
    """Spreads each query's points into a weight for every cell, and multiplies. A TPU gathers and scatters slowly.

    The backward pass computes those weights again, one layer at a time, so memory does not grow with the depth.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, size: Size, locations: Tensor, weights: Tensor) -> Tensor:
        ctx.size = size
        ctx.save_for_backward(values, locations, weights)
        (rows, _), (columns, _) = _axis_weights(locations[..., 1], size[0]), _axis_weights(locations[..., 0], size[1])
        return _spread(rows * weights[..., None], columns).to(values.dtype) @ values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        values, locations, weights = ctx.saved_tensors
        # Otherwise the compiler would find the same ops in the forward pass, and keep their results.
        locations = _after(gradient, locations)
        rows, row_slopes = _axis_weights(locations[..., 1], ctx.size[0])
        columns, column_slopes = _axis_weights(locations[..., 0], ctx.size[1])
        of_values = _spread(rows * weights[..., None], columns).to(gradient.dtype).mT @ gradient
        # The earlier layers do not need the values' gradient, so it could otherwise wait, and its weights with it.
        of_cells = (_after(of_values, gradient) @ values.to(gradient.dtype).mT).float().unflatten(3, ctx.size)
        of_rows = torch.stack([(of_cells * column[..., None, :]).sum(4) for column in columns.unbind(3)], 3)
        of_columns = torch.stack([(of_cells * row[..., None]).sum(3) for row in rows.unbind(3)], 3)
        of_locations = torch.stack([(of_columns * column_slopes).sum(4), (of_rows * row_slopes).sum(4)], 4)
        return of_values, None, of_locations * weights[..., None], (of_rows * rows).sum(4)


def _spread(rows: Tensor, columns: Tensor) -> Tensor:
    """Return the sum of the points' outer products, [B, heads, Q, cells]."""
    by_point = [
        row[..., None] * column[..., None, :] for row, column in zip(rows.unbind(3), columns.unbind(3), strict=True)
    ]
    return sum(by_point[1:], by_point[0]).flatten(3)


def _axis_weights(fractions: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Return bilinear weights [..., length] and their slopes, from the right at a cell's centre as in `grid_sample`."""
    apart = (fractions * length - 0.5)[..., None] - positions(length, fractions).float()
    zero, one = constant(0, apart), constant(1, apart)
    is_near, signs = (apart >= -one) & (apart < one), torch.where(apart >= zero, -one, one)
    return torch.where(is_near, 1 + signs * apart, zero), torch.where(is_near, signs * length, zero)


def _after(earlier: Tensor, tensor: Tensor) -> Tensor:
    """Add to `tensor` a zero that is computed from `earlier`. Unlike a barrier, that binds every compiler."""
    zero = earlier.abs().sum((2, 3), keepdim=True) < constant(0, earlier)
    return tensor + zero.to(tensor.dtype).view(*tensor.shape[:2], *[1] * (tensor.dim() - 2))


def _by_sampling(values: Tensor, size: Size, locations: Tensor, weights: Tensor) -> Tensor:
    maps = values.flatten(0, 1).transpose(1, 2).unflatten(2, size).float()
    samples = F.grid_sample(maps, 2 * locations.flatten(0, 1) - 1, align_corners=False)
    return (samples * weights.flatten(0, 1)[:, None]).sum(3).transpose(1, 2).unflatten(0, values.shape[:2])
