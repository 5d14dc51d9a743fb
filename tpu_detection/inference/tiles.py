"""Detect in overlapping tiles of a large image, and join what the seams have cut."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from tpu_detection.core import rle
from tpu_detection.core.canvas import Size
from tpu_detection.core.records import Detection, Rle
from tpu_detection.core.rle import MaskCrop, crop_of
from tpu_detection.core.tiling import Window, tile_grid
from tpu_detection.data.pixels.bands import Pixels
from tpu_detection.inference.batching import Key, Predicts
from tpu_detection.inference.mask_pieces import agreement, overlap_of, touch

Cell = tuple[int, int]

_SEAM_MARGIN = 0.02
"""A box that ends within this share of the tile's side from a seam counts as cut by it."""
_SAME_OBJECT_IOU = 0.5
_MASK_WEIGHT = 4
"""The exponent on two masks' agreement when pairs are ranked. Where objects cross, it must outweigh their scores."""
_LATER_NEIGHBOURS = ((0, 1), (1, -1), (1, 0), (1, 1))


def tiled(predictor: Predicts, tile: int | None) -> Predicts:
    return predictor if tile is None else _Tiled(predictor, tile)


class _Tiled:
    """This feeds tiles to a predictor as views of their image, so only their detections use more memory."""

    def __init__(self, predictor: Predicts, tile: int) -> None:
        self._predictor, self._tile = predictor, tile

    def predict(self, items: Iterable[tuple[Key, Pixels]]) -> Iterator[tuple[Key, list[Detection]]]:
        begun: dict[int, tuple[Key, Size, dict[Cell, Window], dict[Cell, list[Detection]]]] = {}

        def tiles() -> Iterator[tuple[tuple[int, Cell], Pixels]]:
            for number, (key, image) in enumerate(items):
                pixels = np.asarray(image)
                size = pixels.shape[0], pixels.shape[1]
                begun[number] = key, size, (grid := tile_grid(size, self._tile)), {}
                for cell, (left, top, right, bottom) in grid.items():
                    yield (number, cell), pixels[top:bottom, left:right]

        for (number, cell), detections in self._predictor.predict(tiles()):
            key, size, grid, found = begun[number]
            found[cell] = detections
            if len(found) == len(grid):
                del begun[number]
                yield key, join_tiles(found, grid, size)


class _Part(NamedTuple):
    cell: Cell
    detection: Detection
    """The detection in pixels of the whole image."""
    is_cut: bool
    tile_mask: Rle | None
    """The mask in pixels of the tile, which is quicker to decode. It is None if empty, and the box then decides."""


def join_tiles(found: Mapping[Cell, Sequence[Detection]], grid: Mapping[Cell, Window], size: Size) -> list[Detection]:
    """Merge the tiles' detections into those of the image, best first.

    Two are one object if they agree where their tiles overlap: by their masks, or without those by their boxes.
    """
    parts = {cell: list(_parts(cell, found[cell], grid, size)) for cell in grid}
    groups = {(cell, index): {(cell, index)} for cell in grid for index in range(len(parts[cell]))}
    pairs = []
    for cell, (down, across) in itertools.product(grid, _LATER_NEIGHBOURS):
        if (other := (cell[0] + down, cell[1] + across)) in grid and parts[cell] and parts[other]:
            pairs += [
                (-likeness, (cell, first), (other, second))
                for likeness, first, second in _matches(parts[cell], parts[other], grid[cell], grid[other])
            ]
    for _, first, second in sorted(pairs):
        ours, theirs = groups[first], groups[second]
        if ours is not theirs and all(
            _may_be_one(parts[cell][a], parts[cell][b]) for cell, a in ours for other, b in theirs if cell == other
        ):
            joined = ours | theirs
            groups |= dict.fromkeys(joined, joined)
    objects = [
        _joined([parts[cell][index] for cell, index in sorted(group)], grid)
        for key, group in groups.items()
        if key == min(group)
    ]
    return sorted(objects, key=lambda each: -each.score)


def _parts(cell: Cell, detections: Sequence[Detection], grid: Mapping[Cell, Window], size: Size) -> Iterator[_Part]:
    """Move a tile's detections into the image. Drop cut ones within the overlap, where the next tile sees more."""
    window, (row, column) = grid[cell], cell
    margin = max(_SEAM_MARGIN * (window.right - window.left), 2)
    beside = (row, column - 1), (row - 1, column), (row, column + 1), (row + 1, column)
    outwards = (-1, -1, 1, 1)
    for each in detections:
        box: Any = tuple(np.add(each.box, window[:2] * 2).tolist())
        cut = [side for side in range(4) if beside[side] in grid and abs(box[side] - window[side]) <= margin]
        if any(outwards[side] * (box[side - 2] - grid[beside[side]][side - 2]) > 2 * margin for side in cut):
            continue
        mask = tile_mask = None
        if each.mask is not None:
            crop = crop_of(each.mask)
            mask = rle.from_crop(crop.pixels, crop.left + window.left, crop.top + window.top, *size)
            tile_mask = each.mask if crop.pixels.size else None
        keypoints = None if each.keypoints is None else each.keypoints + np.array([window.left, window.top, 0])
        yield _Part(cell, replace(each, box=box, mask=mask, keypoints=keypoints), bool(cut), tile_mask)


def _matches(
    first: Sequence[_Part], second: Sequence[_Part], one: Window, other: Window
) -> Iterator[tuple[float, int, int]]:
    """Yield the pairs of one class that agree where the tiles overlap, each valued by its scores and similarity."""
    low, high = np.maximum(one[:2], other[:2]), np.minimum(one[2:], other[2:])

    def shared(parts: Sequence[_Part]) -> np.ndarray:
        corners = np.array([each.detection.box for each in parts]).reshape(-1, 2, 2).clip(low, high)
        return np.hstack([corners[:, 0], corners[:, 1] - corners[:, 0]])

    iou = coco_mask.iou(shared(first), shared(second), [False] * len(second))
    labels = [np.array([each.detection.label for each in parts]) for parts in (first, second)]
    common = Window(*low.tolist(), *high.tolist())

    @cache
    def piece(side: int, index: int) -> MaskCrop | None:
        mask = (first, second)[side][index].tile_mask
        return None if mask is None else overlap_of(crop_of(mask), (one, other)[side], common)

    for a, b in np.argwhere((iou > 0) & (labels[0][:, None] == labels[1])).tolist():
        ours, theirs = piece(0, a), piece(1, b)
        likeness, power = (iou[a, b], 1) if ours is None or theirs is None else (agreement(ours, theirs), _MASK_WEIGHT)
        if likeness >= _SAME_OBJECT_IOU:
            yield likeness**power * first[a].detection.score * second[b].detection.score, a, b


def _may_be_one(first: _Part, second: _Part) -> bool:
    """True if two detections of one tile may be one object that joins up outside it, as the arms of a curve do."""
    if first.tile_mask is None or second.tile_mask is None or not (first.is_cut and second.is_cut):
        return False
    return not touch(crop_of(first.tile_mask), crop_of(second.tile_mask))


def _joined(parts: Sequence[_Part], grid: Mapping[Cell, Window]) -> Detection:
    best = max(parts, key=lambda each: each.detection.score)
    pieces = [each.detection for each in parts]
    boxes = np.array([each.box for each in pieces])
    box: Any = (*boxes[:, :2].min(0).tolist(), *boxes[:, 2:].max(0).tolist())
    window = grid[best.cell]
    # An object that something hides in the middle can look whole in one tile, and yet go on in the next.
    goes_on = best.tile_mask is not None and np.any(np.subtract(box, window) * (-1, -1, 1, 1) > 0)
    if not (best.is_cut or goes_on):
        return best.detection
    masks = [each.mask for each in pieces if each.mask is not None]
    keypoints = None
    if best.detection.keypoints is not None:
        poses = np.array([each.keypoints for each in pieces])
        keypoints = poses[poses[:, :, 2].argmax(0), np.arange(poses.shape[1])]
    return replace(best.detection, box=box, mask=rle.union(masks) if masks else None, keypoints=keypoints)
