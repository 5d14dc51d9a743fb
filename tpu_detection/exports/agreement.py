"""Measure how far two lists of detections agree."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from tpu_detection.core.records import Detection


class Tolerance(NamedTuple):
    box_iou: float
    score: float
    mask_iou: float
    keypoints: float
    """The median keypoint's distance, as a share of the box's diagonal."""


EXACT = Tolerance(box_iou=0.98, score=2e-3, mask_iou=0.95, keypoints=0.01)
ROUGH = Tolerance(box_iou=0.5, score=0.5, mask_iou=0.5, keypoints=0.2)


def count_matches(expected: Sequence[Detection], found: Sequence[Detection], tolerance: Tolerance) -> int:
    return sum(any(_agree(wanted, each, tolerance) for each in found) for wanted in expected)


def _agree(a: Detection, b: Detection, tolerance: Tolerance) -> bool:
    if a.label != b.label or not abs(a.score - b.score) <= tolerance.score:
        return False
    boxes = np.array([a.box, b.box])
    sides = boxes[:, 2:] - boxes[:, :2]
    shared = (boxes[:, 2:].min(0) - boxes[:, :2].max(0)).clip(0).prod()
    if not shared >= tolerance.box_iou * (sides.prod(1).sum() - shared):
        return False
    if a.mask is not None and b.mask is not None:
        both, either = (coco_mask.area(coco_mask.merge([a.mask, b.mask], intersect)) for intersect in (True, False))
        return bool(both + 2 >= tolerance.mask_iou * either)  # A pixel or two may lie on the threshold.
    if a.keypoints is not None and b.keypoints is not None:
        distances = np.linalg.norm(a.keypoints[:, :2] - b.keypoints[:, :2], axis=1)
        return bool(np.median(distances) <= tolerance.keypoints * np.linalg.norm(sides[0]))
    return (a.mask is None) == (b.mask is None) and (a.keypoints is None) == (b.keypoints is None)
