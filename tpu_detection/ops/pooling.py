"""Static RoIAlign over one or several feature maps, by either of two kernels that give the same result.

- `pool_by_taps` reads only the cells that a bin touches. It suits CPUs and GPUs.
- `pool_by_products` multiplies by dense weights. It does more arithmetic, but on a TPU's matrix units, and needs
  no gather or scatter. It also handles an adaptive number of samples.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend import is_xla
from tpu_detection.ops.interpolation import Bins, box_bins
from tpu_detection.ops.select import pick, positions

_PRODUCT_ELEMENTS = 2**26
"""The most elements an image's intermediate product may hold. RoIs go through in chunks of that size."""
_TAPS = 2**21
"""The same for an image's taps."""


def pool(
    maps: Sequence[Tensor],
    scales: Sequence[float],
    boxes: Tensor,
    map_index: Tensor,
    output_size: tuple[int, int],
    samples: int,
    aligned: bool = False,
) -> Tensor:
    """Pool each box from the map that `map_index` names. Boxes get no gradient, as in torchvision.

    maps: [B, C, H, W] each. boxes: [B, R, 4]. map_index: [B, R]. Returns [B, R, C, *output_size].
    """
    boxes = boxes.detach()
    facts = boxes.new_tensor([[scale, *each.shape[2:]] for scale, each in zip(scales, maps, strict=True)])
    scale, height, width = (pick(fact, map_index) for fact in facts.unbind(1))
    rows, columns = box_bins(boxes * scale[..., None], height, width, output_size, samples, aligned)
    kernel = pool_by_products if is_xla(boxes.device) or samples <= 0 else pool_by_taps
    with torch.autocast(boxes.device.type, enabled=False):
        return kernel(maps, map_index, rows, columns).permute(0, 1, 4, 2, 3)


def pool_by_taps(maps: Sequence[Tensor], map_index: Tensor, rows: Bins, columns: Bins) -> Tensor:
    """Returns [B, R, rows, columns, C]."""
    table = torch.cat([each.flatten(2).transpose(1, 2) for each in maps], 1)  # [B, cells, C]
    batch, cells, channels = table.shape
    starts = map_index.new_tensor([0, *accumulate(each.shape[2] * each.shape[3] for each in maps[:-1])])
    start = pick(starts, map_index) + positions(batch, table)[:, None] * cells
    table = table.flatten(0, 1).to(rows.start.dtype)

    def pool_chunk(chunk: slice) -> Tensor:
        y, y_weight = _chunk_of(rows, chunk).taps()
        x, x_weight = _chunk_of(columns, chunk).taps()
        row_start = start[:, chunk, None, None] + y * columns.size[:, chunk, None, None].int()
        index = row_start[:, :, :, None, :, None] + x[:, :, None, :, None, :]
        weight = y_weight[:, :, :, None, :, None] * x_weight[:, :, None, :, None, :]
        bags, weight = (each.flatten(4).flatten(0, 3) for each in (index, weight))
        return F.embedding_bag(bags, table, mode="sum", per_sample_weights=weight).view(
            *index.shape[:4], channels
        )

    taps = 4 * rows.bins * rows.samples * columns.bins * columns.samples
    return _joined([pool_chunk(chunk) for chunk in _chunks(map_index, _TAPS // taps)]).to(maps[0].dtype)


def pool_by_products(maps: Sequence[Tensor], map_index: Tensor, rows: Bins, columns: Bins) -> Tensor:
    """Returns [B, R, rows, columns, C]."""
    # Summing over the longer axis first leaves the smaller intermediate.
    if maps[0].shape[2] >= maps[0].shape[3]:
        return _pool_packed([each.permute(0, 2, 3, 1) for each in maps], map_index, rows, columns)
    return _pool_packed([each.permute(0, 3, 2, 1) for each in maps], map_index, columns, rows).transpose(2, 3)


def _pool_packed(maps: Sequence[Tensor], map_index: Tensor, first: Bins, second: Bins) -> Tensor:
    """maps: [B, L, S, C] each, with `first` along L and `second` along S."""
    plane, corners = _pack(maps)
    batch, long, short, channels = plane.shape
    offsets = [pick(each, map_index) for each in first.start.new_tensor(corners).unbind(1)]

    def weights(bins: Bins, offset: Tensor, cells: int, chunk: slice) -> Tensor:
        return (
            _chunk_of(bins, chunk).weights(positions(cells, plane) - offset[:, chunk, None]).to(plane.dtype)
        )

    def pool_chunk(chunk: slice) -> Tensor:
        lines = torch.bmm(weights(first, offsets[0], long, chunk).flatten(1, 2), plane.flatten(2))
        lines = lines.view(batch, -1, first.bins, short, channels).transpose(2, 3).flatten(3)
        cells = torch.matmul(weights(second, offsets[1], short, chunk), lines)
        return cells.unflatten(3, (first.bins, channels)).transpose(2, 3)

    per_roi = first.bins * max(short * channels, 16 * long)
    return _joined([pool_chunk(chunk) for chunk in _chunks(map_index, _PRODUCT_ELEMENTS // per_roi)])


def _pack(maps: Sequence[Tensor]) -> tuple[Tensor, list[tuple[int, int]]]:
    """Lay maps out on one plane, so that a RoI is pooled once and not once a level. Returns it and their corners.

    Maps share a shelf while they fit beside one another: an FPN's upper levels all fit on the second.
    """
    short = max(each.shape[2] for each in maps)
    shelves: list[list[Tensor]] = []
    corners = []
    start, end, used = 0, 0, short
    for each in maps:
        if used + each.shape[2] > short:
            shelves.append([])
            start, used = end, 0
        shelves[-1].append(each)
        corners.append((start, used))
        end, used = max(end, start + each.shape[1]), used + each.shape[2]

    def padded(tensor: Tensor, long: int, short: int) -> Tensor:
        return F.pad(tensor, (0, 0, 0, short - tensor.shape[2], 0, long - tensor.shape[1]))

    def shelf_of(members: list[Tensor]) -> Tensor:
        long = max(each.shape[1] for each in members)
        return padded(torch.cat([padded(each, long, each.shape[2]) for each in members], 2), long, short)

    return torch.cat([shelf_of(members) for members in shelves], 1), corners


def _chunks(map_index: Tensor, most: int) -> list[slice]:
    """Equal slices of at most `most` RoIs."""
    count = map_index.shape[1]
    size = -(-count // -(-count // max(most, 1)))
    return [slice(start, start + size) for start in range(0, count, size)]


def _chunk_of(bins: Bins, chunk: slice) -> Bins:
    return bins._replace(start=bins.start[:, chunk], length=bins.length[:, chunk], size=bins.size[:, chunk])


def _joined(chunks: list[Tensor]) -> Tensor:
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks, 1)
