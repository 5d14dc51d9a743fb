"""Find the pairs of a detection and an object that overlap enough to match, without trying all pairs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import shapely
from pycocotools import mask as coco_mask

from tpu_detection.evaluation.evaluator import keypoint_similarity

LEAST_OVERLAP = 0.5
"""COCO's lowest threshold."""
_ROUNDING = 1e-3

Overlaps = list[list[tuple[int, float]]]
"""Each detection's (object index, overlap) pairs, for the overlaps of `LEAST_OVERLAP` or more."""


def box_overlaps(found: Sequence[Sequence[float]], truths: Sequence[Sequence[float]], crowds: list[bool]) -> Overlaps:
    """Compare [x, y, width, height] boxes by IoU. For a crowd, use the share of the detection that lies inside it."""
    overlaps: Overlaps = [[] for _ in found]
    if not found or not truths:
        return overlaps
    ours, theirs = np.array(found, float), np.array(truths, float)
    # What covers half of a box covers its centre.
    centres = ours[:, :2] + ours[:, 2:] / 2
    rows, columns = _tree(_corners(theirs)).query(shapely.points(centres))
    ours, theirs = ours[rows], theirs[columns]
    ends = np.minimum(ours[:, :2] + ours[:, 2:], theirs[:, :2] + theirs[:, 2:])
    shared, area = (ends - np.maximum(ours[:, :2], theirs[:, :2])).clip(0).prod(1), ours[:, 2:].prod(1)
    whole = np.where(np.array(crowds)[columns], area, area + theirs[:, 2:].prod(1) - shared)
    iou = np.divide(shared, whole, out=np.zeros_like(shared), where=shared > 0)
    kept = iou >= LEAST_OVERLAP
    for row, column, value in zip(rows[kept].tolist(), columns[kept].tolist(), iou[kept].tolist(), strict=True):
        overlaps[row].append((column, value))
    return overlaps


def mask_overlaps(found: Sequence[Any], truths: Sequence[Any], crowds: list[bool]) -> Overlaps:
    """Compare run-length masks as `box_overlaps` compares boxes."""
    areas, is_crowd = np.array([coco_mask.area(each) for each in truths], float), np.array(crowds)

    def compare(row: int, near: np.ndarray) -> Iterator[tuple[int, float]]:
        area = float(coco_mask.area(found[row]))
        near = near[(areas[near] >= LEAST_OVERLAP * area) & (is_crowd[near] | (area >= LEAST_OVERLAP * areas[near]))]
        return ((at, coco_mask.iou([found[row]], [truths[at]], [crowds[at]])[0, 0]) for at in near.tolist())

    ours, theirs = (_corners(np.array([coco_mask.toBbox(each) for each in side])) for side in (found, truths))
    return _among_neighbours(ours, theirs, compare)


def keypoint_overlaps(found: Sequence[dict], truths: Sequence[dict], sigmas: np.ndarray) -> Overlaps:
    """Compare entries in COCO's format by their keypoint similarity."""

    def around(points: np.ndarray, margin: float = 0) -> list[float]:
        return [*(points.min(0) - margin), *(points.max(0) + margin)]

    def reach(truth: dict) -> list[float]:
        """Return a box that any match must touch: a mean similarity needs at least one point that is as similar."""
        points, (corner, size) = np.reshape(truth["keypoints"], (-1, 3)), np.reshape(truth["bbox"], (2, 2))
        counted = points[points[:, 2] > 0, :2] if truth["num_keypoints"] else [corner - size, corner + 2 * size]
        return around(np.array(counted), sigmas.max() * np.sqrt(-8 * np.log(LEAST_OVERLAP) * truth["area"]))

    def compare(row: int, near: np.ndarray) -> Iterator[tuple[int, float]]:
        similarity = keypoint_similarity([found[row]], [truths[at] for at in near], sigmas)
        return zip(near.tolist(), similarity[0].tolist(), strict=True)

    ours = np.array([around(np.reshape(each["keypoints"], (-1, 3))[:, :2]) for each in found])
    return _among_neighbours(ours, np.array([reach(each) for each in truths]), compare)


def _among_neighbours(
    found: np.ndarray, truths: np.ndarray, compare: Callable[[int, np.ndarray], Iterator[tuple[int, float]]]
) -> Overlaps:
    """Call `compare` for each detection and the objects whose boxes touch its box. Boxes are given as corners."""
    tree = _tree(truths)
    return [
        [pair for pair in compare(row, tree.query(box)) if pair[1] >= LEAST_OVERLAP]
        for row, box in enumerate(shapely.box(*found.T))
    ]


def _tree(corners: np.ndarray) -> shapely.STRtree:
    return shapely.STRtree(shapely.box(*(corners[:, :2] - _ROUNDING).T, *(corners[:, 2:] + _ROUNDING).T))


def _corners(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
