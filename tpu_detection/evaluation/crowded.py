"""Compute COCO's matching and curves for a class with a crowded image, comparing only the pairs that overlap.

The libraries build a table of every detection against every object. The results here are the same as theirs.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpu_detection.evaluation.overlaps import Overlaps, box_overlaps, keypoint_overlaps, mask_overlaps

_MOST_PAIRS = 50_000
"""The libraries' table is faster for up to this many pairs in one image."""
RIGHT, WRONG, IGNORED = 1, 0, -1


def is_crowded(truths: Sequence[dict], found: Sequence[dict], limit: int) -> bool:
    objects, detections = (Counter(each["image_id"] for each in side) for side in (truths, found))
    return any(count * min(detections[image], limit) > _MOST_PAIRS for image, count in objects.items())


def crowded_curves(truths: Sequence[dict], found: Sequence[dict], params: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return precision [IoU, recall, size] and recall [IoU, size], with -1 for a size that has no objects.

    truths, found: one class's annotations and detections in COCO's format. params: the evaluator's parameters.
    """
    ranked, overlaps = ranked_overlaps(truths, found, params)
    precision = np.full((len(params.iouThrs), len(params.recThrs), len(params.areaRng)), -1.0)
    recall = precision[:, 0].copy()
    for size in range(len(params.areaRng)):
        counted, by_threshold = match(truths, ranked, overlaps, params, size)
        if not (objects := len(counted)):
            continue
        for row, outcomes in enumerate(by_threshold):
            right = outcomes[outcomes != IGNORED].cumsum()
            best_from_here = np.maximum.accumulate((right / np.arange(1, len(right) + 1))[::-1])[::-1]
            precision[row, :, size] = np.append(best_from_here, 0)[np.searchsorted(right / objects, params.recThrs)]
            recall[row, size] = right.max(initial=0) / objects
    return precision, recall


def match(
    truths: Sequence[dict], ranked: Sequence[dict], overlaps: Overlaps, params: Any, size: int
) -> tuple[list[dict], np.ndarray]:
    """Return the objects that count at one of the evaluator's sizes, and the detections' outcomes [IoU, rank]."""
    least, most = params.areaRng[size]
    crowds = [bool(each["iscrowd"]) for each in truths]
    ignored = [
        bool(each["iscrowd"]) or each.get("num_keypoints") == 0 or not least <= each["area"] <= most for each in truths
    ]
    # A detection prefers an object that counts, then the larger overlap, then the later object.
    choices = [
        (rank, sorted(own, key=lambda pair: (ignored[pair[0]], -pair[1], -pair[0])))
        for rank, own in enumerate(overlaps)
        if own
    ]
    unmatched = np.array([WRONG if least <= each["area"] <= most else IGNORED for each in ranked], np.int8)
    outcomes = np.tile(unmatched, (len(params.iouThrs), 1))
    for row, threshold in zip(outcomes, params.iouThrs.tolist(), strict=True):
        taken = set()
        for rank, own in choices:
            for index, overlap in own:
                if overlap >= threshold and (crowds[index] or index not in taken):
                    taken.add(index)
                    row[rank] = IGNORED if ignored[index] else RIGHT
                    break
    return [each for each, is_ignored in zip(truths, ignored, strict=True) if not is_ignored], outcomes


def ranked_overlaps(truths: Sequence[dict], found: Sequence[dict], params: Any) -> tuple[list[dict], Overlaps]:
    """Return the scored detections, best first over all images, and what each overlaps among `truths`."""
    places, detections = defaultdict(list), defaultdict(list)
    for index, each in enumerate(truths):
        places[each["image_id"]].append(index)
    for each in found:
        detections[each["image_id"]].append(each)
    rows: list[tuple[dict, list[tuple[int, float]]]] = []
    for image in sorted(detections):
        best, indices = sorted(detections[image], key=lambda each: -each["score"])[: params.maxDets[-1]], places[image]
        overlaps = _overlaps(best, [truths[index] for index in indices], params) if indices else [[] for _ in best]
        rows += zip(best, ([(indices[at], overlap) for at, overlap in own] for own in overlaps), strict=True)
    rows.sort(key=lambda row: -row[0]["score"])
    return [each for each, _ in rows], [own for _, own in rows]


def _overlaps(found: Sequence[dict], truths: Sequence[dict], params: Any) -> Overlaps:
    if params.iouType == "keypoints":
        return keypoint_overlaps(found, truths, np.asarray(params.kpt_oks_sigmas))
    key, measure = ("bbox", box_overlaps) if params.iouType == "bbox" else ("segmentation", mask_overlaps)
    crowds = [bool(each["iscrowd"]) for each in truths]
    return measure([each[key] for each in found], [each[key] for each in truths], crowds)
