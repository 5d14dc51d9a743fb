"""Run-length masks, made and checked without a bitmap of the whole image."""

import re
from collections.abc import Sequence

import numpy as np
from pycocotools import mask as coco_mask

from tpu_detection.core.records import Rle

# A number is up to seven characters, of which only the last is below "P".
_COMPRESSED = re.compile(r"(?:[P-o]{0,6}[0-O])+")


def from_counts(counts: Sequence[int] | np.ndarray, height: int, width: int) -> Rle:
    """counts: the lengths of alternating runs of 0 and 1, column by column."""
    return _as_text(coco_mask.frPyObjects({"counts": counts, "size": [height, width]}, height, width))


def from_segmentation(segmentation: Sequence[np.ndarray] | Rle, height: int, width: int) -> Rle:
    if isinstance(segmentation, dict):
        return segmentation
    polygons = [polygon.tolist() for polygon in segmentation]
    return _as_text(coco_mask.merge(coco_mask.frPyObjects(polygons, height, width)))


def from_pixels(pixels: np.ndarray) -> Rle:
    return _as_text(coco_mask.encode(np.asfortranarray(pixels, dtype=np.uint8)))


def from_crop(crop: np.ndarray, left: int, top: int, height: int, width: int) -> Rle:
    """The mask that equals the boolean `crop` at (left, top), and is empty elsewhere."""
    columns = np.pad(crop.T, ((0, 0), (1, 1)))
    x, y = np.nonzero(columns[:, 1:] != columns[:, :-1])
    # A run that goes on from the foot of one column to the head of the next is one run.
    edges, repeats = np.unique((x + left) * height + y + top, return_counts=True)
    edges = edges[(repeats == 1) & (edges < height * width)]
    return from_counts(np.diff(edges, prepend=0, append=height * width), height, width)


def covers_its_size(mask: Rle) -> bool:
    """Whether the runs add up to height x width. The evaluators loop for ever on a mask whose runs do not."""
    from faster_coco_eval.mask_api_new_cpp import toUncompressedRLE

    if not _COMPRESSED.fullmatch(mask["counts"]):
        return False
    try:
        (unpacked,) = toUncompressedRLE([mask])
    except ValueError:
        return False
    return sum(unpacked["counts"]) == mask["size"][0] * mask["size"][1]


def _as_text(rle: dict) -> Rle:
    return {"size": [int(length) for length in rle["size"]], "counts": rle["counts"].decode()}
