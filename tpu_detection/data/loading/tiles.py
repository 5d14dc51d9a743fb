"""Cut a labelled image into tiles to train on."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tpu_detection.core.records import Annotation, LostImage, Record, Tile
from tpu_detection.core.tiling import tile_grid
from tpu_detection.data.loading.examples import training_objects

_LEAST_SHARE = 0.1
"""A tile keeps an object if it shows this share of the object's area, or of its own. Its neighbour gets the rest."""


def tiles_of(record: Record, side: int) -> Iterator[Record]:
    objects, whole = training_objects(record), (record.height, record.width)
    boxes = np.array([each.box for each in objects]).reshape(-1, 2, 2).clip(0, whole[::-1])
    areas = (boxes[:, 1] - boxes[:, 0]).prod(1)
    for left, top, right, bottom in tile_grid(whole, side).values():
        size = bottom - top, right - left
        cut = (boxes - (left, top)).clip(0, size[::-1])
        shown = (cut[:, 1] - cut[:, 0]).prod(1) > _LEAST_SHARE * np.minimum(areas, size[0] * size[1])
        own = tuple(_moved(objects[index], cut[index], left, top) for index in np.flatnonzero(shown))
        place = record.image_id, record.path, *size
        yield LostImage(*place, ()) if isinstance(record, LostImage) else Tile(*place, own, left, top, whole)


def _moved(item: Annotation, corners: np.ndarray, left: int, top: int) -> Annotation:
    """Move an object into a tile's coordinates. Keypoints outside the tile are hidden later, as after any crop."""
    keypoints = None if item.keypoints is None else item.keypoints - (left, top, 0)
    return replace(item, box=tuple(corners.ravel().tolist()), keypoints=keypoints)
