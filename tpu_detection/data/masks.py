"""Masks as polygons, as COCO run lengths and as pixels."""

from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from tpu_detection.core.records import Annotation, Box, Rle
from tpu_detection.core.rle import MaskCrop, checked, crop_of, from_counts, from_segmentation, run_lengths
from tpu_detection.data.reading import limits
from tpu_detection.data.reading.parsing import EXPORT_AGAIN, as_list, check_pixels, numbers, whole_number
from tpu_detection.data.reading.problems import WRONG_IMAGE, Fault, show, show_size


def decode_mask(annotation: Annotation, height: int, width: int) -> np.ndarray:
    """Return the mask as [height, width] uint8 of 0 and 1."""
    return rle_pixels(_as_rle(annotation, height, width))


def decode_crop(annotation: Annotation, height: int, width: int) -> MaskCrop:
    return crop_of(_as_rle(annotation, height, width))


def _as_rle(annotation: Annotation, height: int, width: int) -> Rle:
    """Return the object's mask, or its filled box if it has none."""
    return from_segmentation(annotation.segmentation or [box_polygon(annotation.box)], height, width)


def box_polygon(box: Box) -> np.ndarray:
    x1, y1, x2, y2 = box
    return np.array([x1, y1, x2, y1, x2, y2, x1, y2], dtype=np.float64)


def rle_pixels(rle: Rle) -> np.ndarray:
    height, width = rle["size"]
    runs = run_lengths(rle["counts"])
    columns = np.repeat((np.arange(len(runs)) % 2).astype(np.uint8), runs).reshape(width, height)
    return np.ascontiguousarray(columns.T)


def encode_instances(ids: np.ndarray) -> dict[int, Rle]:
    """Return a mask for each non-zero value of [H, W] `ids`, in a single pass over the pixels."""
    flat = ids.ravel(order="F")
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    spans = np.stack([starts, np.append(starts[1:], flat.size)], axis=1)
    order = np.argsort(flat[starts], kind="stable")
    values, firsts = np.unique(flat[starts][order], return_index=True)
    return {
        int(value): from_counts(np.trim_zeros(np.diff(own.ravel(), prepend=0, append=flat.size), "b"), *ids.shape)
        for value, own in zip(values, np.split(spans[order], firsts[1:]), strict=True)
        if value
    }


def checked_rle(value: dict[str, Any]) -> Rle:
    """Parse and check a run-length mask from a label file, compressed or not."""
    size = [whole_number(side, "the mask's size") for side in as_list(value.get("size"), "the mask's size")]
    if len(size) != 2 or min(size) < 1:
        raise Fault("A mask's size is not [height, width]", EXPORT_AGAIN, show(size))
    height, width = size
    check_pixels((height, width))
    counts = value.get("counts")
    try:
        return checked(counts if isinstance(counts, str) else numbers(counts, "the mask's counts"), height, width)
    except ValueError as error:
        detail = f"{show(counts)} for {show_size((height, width))}"
        raise Fault(f"A mask's counts {error}", EXPORT_AGAIN, detail) from None


def check_reach(polygon: np.ndarray, size: tuple[int, int]) -> None:
    """Refuse a polygon that is too large. pycocotools' memory grows with its outline, on the image or off it."""
    if not polygon.dot(polygon) <= len(polygon) * (4 * max(size)) ** 2:
        detail = f"it reaches {np.abs(polygon).max():g} on {show_size(size)}"
        raise Fault("A polygon lies far outside its image", WRONG_IMAGE, detail)
    if len(polygon) * max(size) > limits.OUTLINE / 8:
        length = np.abs(np.diff(polygon.reshape(-1, 2), axis=0)).max(axis=1).sum()
        if length > limits.OUTLINE:
            cause = f"A polygon's outline is over the limit of {limits.OUTLINE:,} pixels"
            raise Fault(cause, "Simplify it, or store it as a run-length mask", f"{length:,.0f}")


def mask_box(segmentation: list[np.ndarray] | Rle) -> Box:
    if isinstance(segmentation, dict):
        x, y, width, height = coco_mask.toBbox(segmentation).tolist()
        return x, y, x + width, y + height
    points = np.concatenate(segmentation).reshape(-1, 2)
    (x1, y1), (x2, y2) = points.min(axis=0).tolist(), points.max(axis=0).tolist()
    return x1, y1, x2, y2


def mask_area(segmentation: list[np.ndarray] | Rle, height: int, width: int) -> float:
    """Return the area in pixels, as COCO's tools count it."""
    return float(coco_mask.area(from_segmentation(segmentation, height, width)))
