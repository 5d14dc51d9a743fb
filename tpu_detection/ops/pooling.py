"""Static RoIAlign on a plane of feature maps, by either of two kernels that give the same result.

- `pool_by_taps` reads only the cells that a bin touches. It suits CPUs and GPUs.
- `pool_by_products` multiplies by dense weights. It does more arithmetic, but on a TPU's matrix units, and needs
  no gather or scatter. It also handles an adaptive number of samples.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend import computed_once, constant, front_end_of, is_static, rows_per_chip, without_autocast
from tpu_detection.backend.kernels.pooling import pool_image, pool_tile, spread_rows
from tpu_detection.ops.interpolation import Bins, box_bins
from tpu_detection.ops.plane import Plane
from tpu_detection.ops.select import pick, positions

_PRODUCT_BYTES = 192 * 2**20
"""The most that an image's intermediate product may take. RoIs go through in chunks of that size."""
_TILE_BYTES = 44 * 2**20
"""The same in bf16 on XLA. With the standard plane's 50 MiB, that fits the 128 MiB of a v5e or v6e."""
_TAPS = 2**21
"""The most taps of an image that are held at once."""


class Axis(NamedTuple):
    """The RoIs' bins along the plane's rows or columns, and where on the plane each one's map begins."""

    bins: Bins
    offset: Tensor

    def chunks(self, most: int) -> list["Axis"]:
        """Split the RoIs into equal parts of at most `most`."""
        count = self.offset.shape[1]
        size = -(-count // -(-count // max(most, 1)))
        if size == count:
            return [self]
        fields = (each.split(size, 1) for each in (self.bins.start, self.bins.length, self.bins.size, self.offset))
        return [
            Axis(Bins(start, length, extent, self.bins.bins, self.bins.samples), offset)
            for start, length, extent, offset in zip(*fields, strict=True)
        ]

    def weights(self, cells: int, dtype: torch.dtype) -> Tensor:
        """Return the dense weights, [B, R, bins, cells]."""
        return computed_once(self.bins.weights(positions(cells, self.offset) - self.offset[..., None]).to(dtype))

    def taps(self) -> tuple[Tensor, Tensor]:
        cells, weights = self.bins.taps()
        return cells + self.offset[..., None, None], weights


def pool(
    plane: Plane,
    scales: Sequence[float],
    boxes: Tensor,
    level: Tensor,
    output_size: tuple[int, int],
    samples: int,
    aligned: bool = False,
) -> Tensor:
    """Pool each box from the map that `level` names. Boxes get no gradient, as in torchvision.

    scales: one for each map. boxes: [B, R, 4]. level: [B, R] int32. Returns [B, R, C, *output_size].
    """
    front_end_of(boxes.device).allow_backward(boxes.device)
    top, left, height, width = plane.places_of(level)
    boxes = boxes.detach() * pick(boxes.new_tensor(scales), level)[..., None]
    if plane.transposed:
        boxes = boxes.unflatten(-1, (2, 2)).flip(-1).flatten(-2)
        output_size = output_size[::-1]
    rows, columns = box_bins(boxes, height.to(boxes.dtype), width.to(boxes.dtype), output_size, samples, aligned)
    kernel = pool_by_products if is_static(boxes.device) or samples <= 0 else pool_by_taps
    with without_autocast(boxes.device):
        pooled = kernel(plane.values, Axis(rows, top), Axis(columns, left))
    return pooled.transpose(3, 4) if plane.transposed else pooled


def pool_by_taps(values: Tensor, rows: Axis, columns: Axis) -> Tensor:
    batch, height, width, channels = values.shape
    table = values.flatten(0, 2).to(rows.bins.start.dtype)
    first_row = positions(batch, values).view(-1, 1, 1, 1) * height

    def pool_chunk(rows: Axis, columns: Axis) -> Tensor:
        (y, y_weight), (x, x_weight) = rows.taps(), columns.taps()
        index = ((first_row + y) * width)[:, :, :, None, :, None] + x[:, :, None, :, None, :]
        weight = y_weight[:, :, :, None, :, None] * x_weight[:, :, None, :, None, :]
        bags, weight = (each.flatten(4).flatten(0, 3) for each in (index, weight))
        pooled = F.embedding_bag(bags, table, mode="sum", per_sample_weights=weight)
        return pooled.view(*index.shape[:4], channels).permute(0, 1, 4, 2, 3)

    most = _TAPS // (4 * rows.bins.bins * columns.bins.bins * rows.bins.samples**2)
    chunks = zip(rows.chunks(most), columns.chunks(most), strict=True)
    return torch.cat([pool_chunk(*chunk) for chunk in chunks], 1).to(values.dtype)


def pool_by_products(values: Tensor, rows: Axis, columns: Axis) -> Tensor:
    """Pool by two matmuls. The first sums along the plane's long side, which leaves the smaller intermediate."""
    return _Products.apply(values, rows, columns)


class _Products(torch.autograd.Function):
    """Pools by matmuls. The equations have b images, r RoIs, y and x cells, p and q bins, and c channels.

    The backward pass computes the weights again, so nothing large is kept for it.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, rows: Axis, columns: Axis) -> Tensor:
        ctx.shape, ctx.axes = values.shape, (rows, columns)
        if _is_static_bf16(values):
            return _pool_in_tiles(values, rows, columns)
        pooled: list[Tensor] = []
        for chunk in _chunks(values.shape, values.dtype, rows, columns):
            down, across = _weights(values.shape, values.dtype, *chunk, after=pooled[-1] if pooled else None)
            lines = _contract("brqx,byxc->brqyc", across, values)
            pooled.append(_contract("brpy,brqyc->brcpq", down, lines))
        return torch.cat(pooled, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows, columns = ctx.axes
        if _is_static_bf16(gradient):
            front_end, down = front_end_of(gradient.device), rows.weights(ctx.shape[1], gradient.dtype)
            # These lines never reach memory, which saves half the cycles and any need for chunks.
            lines = front_end.run(spread_rows, down, gradient.permute(0, 1, 3, 4, 2))
            across = columns.weights(ctx.shape[2], gradient.dtype)
            # The compiler keeps this order of operands, and the other takes twice the cycles.
            return front_end.einsum("brqyc,brqx->bycx", lines, across).transpose(2, 3), None, None

        total, start = None, 0
        for chunk in _chunks(ctx.shape, gradient.dtype, rows, columns):
            down, across = _weights(ctx.shape, gradient.dtype, *chunk, after=total)
            lines = _contract("brpy,brcpq->brqyc", down, gradient[:, start : start + down.shape[1]])
            part = _contract("brqx,brqyc->byxc", across, lines)
            total, start = part if total is None else total + part, start + down.shape[1]
        assert total is not None
        return total, None, None


def _is_static_bf16(values: Tensor) -> bool:
    return is_static(values.device) and values.dtype == torch.bfloat16


def _pool_in_tiles(values: Tensor, rows: Axis, columns: Axis) -> Tensor:
    """Run the forward pass in tiles whose plane and lines fit a TPU's on-chip memory. That halves its cycles."""
    front_end, (batch, height, width, channels) = front_end_of(values.device), values.shape
    down, across = rows.weights(height, values.dtype), columns.weights(width, values.dtype)
    roi_bytes = values.dtype.itemsize * columns.bins.bins * height * channels
    if rows_per_chip(batch) * down.shape[1] * roi_bytes <= _TILE_BYTES:
        return pool_tile(front_end, values, down, across).permute(0, 1, 4, 2, 3)
    # A multiple of 8 RoIs fills whole vector registers.
    most = max(_TILE_BYTES // roi_bytes // 8, 1) * 8
    return front_end.map_rows(pool_image, values, down, across, most=most).permute(0, 1, 4, 2, 3)


def _chunks(shape: torch.Size, dtype: torch.dtype, rows: Axis, columns: Axis) -> Iterator[tuple[Axis, Axis]]:
    _, height, width, channels = shape
    # With few channels the weights and their temporaries are the larger part.
    most = _PRODUCT_BYTES // (dtype.itemsize * columns.bins.bins * max(height * channels, 16 * width))
    return zip(rows.chunks(most), columns.chunks(most), strict=True)


def _weights(
    shape: torch.Size, dtype: torch.dtype, rows: Axis, columns: Axis, after: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return a chunk's weights, made to depend on `after`, or XLA's CPU backend would hold all chunks at once."""
    if after is not None and after.numel():
        zero = (after.abs().flatten(1).amin(1, keepdim=True) < constant(0, after)).int()
        rows, columns = (axis._replace(offset=axis.offset + zero) for axis in (rows, columns))
    return rows.weights(shape[1], dtype), columns.weights(shape[2], dtype)


def _contract(equation: str, weights: Tensor, values: Tensor) -> Tensor:
    """Compute an einsum. A TPU uses `bmm`, since torch_xla's einsum ignores the setting for exact fp32 matmuls."""
    if not is_static(values.device):
        return torch.einsum(equation, weights, values)
    left, right, result = re.split(",|->", equation)
    sizes = dict(zip(left + right, (*weights.shape, *values.shape), strict=True))
    shared = [axis for axis in result if axis in left and axis in right]
    summed = [axis for axis in left if axis not in result]
    rows, columns = ([axis for axis in own if axis not in shared + summed] for own in (left, right))

    def matrices(tensor: Tensor, axes: str, *groups: list[str]) -> Tensor:
        ordered = tensor.permute([axes.index(axis) for group in groups for axis in group])
        return ordered.reshape([math.prod([sizes[axis] for axis in group]) for group in groups])

    product = matrices(weights, left, shared, rows, summed).bmm(matrices(values, right, shared, summed, columns))
    axes = shared + rows + columns
    return product.view([sizes[axis] for axis in axes]).permute([axes.index(axis) for axis in result])
