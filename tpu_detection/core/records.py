"""Labelled images as every reader returns them, and detections as the predictor returns them.

Coordinates are pixels of the upright image (after EXIF rotation) at its stored size.
Label `i` means `classes[i - 1]`; 0 is the background.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Box = tuple[float, float, float, float]
"""x1, y1, x2, y2."""
Rle = dict[str, Any]
"""A compressed COCO run-length mask: {"size": [height, width], "counts": str}."""


@dataclass(frozen=True, slots=True)
class Annotation:
    label: int
    box: Box
    area: float
    segmentation: list[np.ndarray] | Rle | None = None
    """Polygons, each a flat float64 array of x and y, or a mask."""
    keypoints: np.ndarray | None = None
    """[K, 3] of x, y and visibility."""
    crowd: bool = False


class Thumbnail(NamedTuple):
    shape: np.ndarray
    """A flat vector whose dot product with another image's is their correlation. A plain image has zeros."""
    colour: tuple[float, ...]
    """The mean of red, green and blue. Zeros unless the image has 8 bits."""


@dataclass(frozen=True, slots=True)
class Record:
    """One image and its objects."""

    image_id: int | str
    """The data set's own id where it has one. Unique within a split."""
    path: Path
    height: int
    width: int
    annotations: tuple[Annotation, ...]
    digests: tuple[str, ...] = field(default=(), kw_only=True, compare=False, repr=False)
    """The digests of the file and, if decoded, of the pixels. Two images that share a digest are the same."""
    thumbnail: Thumbnail | None = field(default=None, kw_only=True, compare=False, repr=False)
    """Used to find near-duplicates. It is None if the pixels were not decoded."""


@dataclass(frozen=True, slots=True)
class Tile(Record):
    """A window of the image at `path`. Boxes and keypoints are in its pixels, and masks in the whole image's."""

    left: int
    top: int
    whole: tuple[int, int]
    """The image's height and width."""


@dataclass(frozen=True, slots=True)
class LostImage(Record):
    """An image that went missing after its run began. A blank image keeps its place in the batches."""


@dataclass(frozen=True, slots=True)
class KeypointSchema:
    names: tuple[str, ...]
    flip_order: tuple[int, ...] | None = None
    """The keypoint that takes each one's place in a mirrored image, or None if that is unknown."""
    sigmas: tuple[float, ...] | None = None
    skeleton: tuple[tuple[int, int], ...] = ()
    """Pairs of 0-based keypoint indices."""


@dataclass(frozen=True, slots=True)
class Split:
    """Images that are trained on or scored together."""

    records: tuple[Record, ...]
    classes: tuple[str, ...]
    category_ids: tuple[int, ...]
    """The id that this split's own files give each class."""
    keypoints: KeypointSchema | None = None


@dataclass(frozen=True, slots=True)
class Detection:
    label: int
    box: Box
    score: float
    mask: Rle | None = None
    keypoints: np.ndarray | None = None
    """[K, 3] of x, y and score."""
