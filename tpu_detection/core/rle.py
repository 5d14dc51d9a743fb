"""Run-length masks, made and checked without a bitmap of the whole image."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from tpu_detection.core.records import Rle


class MaskCrop(NamedTuple):
    """The smallest rectangle that holds a mask."""

    pixels: np.ndarray
    """[h, w] bool."""
    top: int
    left: int

    @staticmethod
    def of(pixels: np.ndarray, left: int = 0, top: int = 0) -> "MaskCrop":
        """Crop a mask that is nonzero inside the object. `left` and `top` place `pixels` in the image."""
        rows, columns = np.flatnonzero(pixels.any(axis=1)), np.flatnonzero(pixels.any(axis=0))
        if len(rows) == 0:
            return MaskCrop(np.zeros((0, 0), bool), 0, 0)
        inside = pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] != 0
        return MaskCrop(inside, top + int(rows[0]), left + int(columns[0]))

    @property
    def box(self) -> tuple[int, int, int, int]:
        return self.left, self.top, self.left + self.pixels.shape[1], self.top + self.pixels.shape[0]


def from_counts(counts: Sequence[int] | np.ndarray, height: int, width: int) -> Rle:
    """Compress `counts`, the lengths of alternating runs of 0 and 1, column by column."""
    return _as_text(coco_mask.frPyObjects({"counts": counts, "size": [height, width]}, height, width))


def from_segmentation(segmentation: Sequence[np.ndarray] | Rle, height: int, width: int) -> Rle:
    if isinstance(segmentation, dict):
        return segmentation
    polygons = [polygon.tolist() for polygon in segmentation]
    return _as_text(coco_mask.merge(coco_mask.frPyObjects(polygons, height, width)))


def from_pixels(pixels: np.ndarray) -> Rle:
    return _as_text(coco_mask.encode(np.asfortranarray(pixels, dtype=np.uint8)))


def from_crop(crop: np.ndarray, left: int, top: int, height: int, width: int) -> Rle:
    """Return the mask that equals the boolean `crop` at (left, top), and is empty elsewhere."""
    columns = np.pad(crop.T, ((0, 0), (1, 1)))
    x, y = np.nonzero(columns[:, 1:] != columns[:, :-1])
    # A run that goes on from the foot of one column to the head of the next is one run.
    edges, repeats = np.unique((x + left) * height + y + top, return_counts=True)
    edges = edges[(repeats == 1) & (edges < height * width)]
    return from_counts(np.diff(edges, prepend=0, append=height * width), height, width)


def union(masks: Sequence[Rle]) -> Rle:
    return _as_text(coco_mask.merge(masks))


def crop_of(rle: Rle) -> MaskCrop:
    """Decode a mask into its crop, unpacking only the columns that the object touches."""
    runs, height = run_lengths(rle["counts"]), rle["size"][0]
    left = int(runs[0]) // height
    runs[0] -= left * height
    if len(runs) % 2:
        runs[-1] %= height
    return MaskCrop.of(np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(-1, height).T, left)


def run_lengths(text: str) -> np.ndarray:
    """Unpack COCO's string: signed numbers in groups of 5 bits, each relative to the run two before it."""
    codes = np.frombuffer(text.encode(errors="replace"), dtype=np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes & 32 == 0)
    lengths = np.diff(ends, prepend=-1)
    if not len(ends) or ends[-1] != len(codes) - 1 or lengths.max() > 7 or (codes >> 6).any():
        raise ValueError("are not COCO's run-length text")
    starts = ends + 1 - lengths
    shifts = 5 * (np.arange(len(codes)) - np.repeat(starts, lengths))
    runs = np.add.reduceat((codes & 31) << shifts, starts) - ((codes[ends] >> 4 & 1) << 5 * lengths)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def checked(counts: Any, height: int, width: int) -> Rle:
    """Return the mask of run lengths from a file, or raise a ValueError that says what is wrong with them.

    They may be COCO's text or a list. pycocotools trusts them, and can crash or loop for ever on wrong ones.
    """
    runs = run_lengths(counts) if isinstance(counts, str) else np.asarray(counts)
    are_lengths = runs.ndim == 1 and runs.dtype.kind in "if" and ((runs >= 0) & (runs == runs.round())).all()
    if not are_lengths or runs.sum(dtype=np.float64) != height * width:
        raise ValueError("do not add up to its size")
    return from_counts(runs.astype(np.int64), height, width)


def _as_text(rle: dict) -> Rle:
    return {"size": [int(length) for length in rle["size"]], "counts": rle["counts"].decode()}
