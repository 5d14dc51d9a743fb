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
_RIGHT, _WRONG, _IGNORED = 1, 0, -1


def is_crowded(truths: Sequence[dict], found: Sequence[dict], limit: int) -> bool:
    objects, detections = (Counter(each["image_id"] for each in side) for side in (truths, found))
    return any(count * min(detections[image], limit) > _MOST_PAIRS for image, count in objects.items())


def crowded_curves(truths: Sequence[dict], found: Sequence[dict], params: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return precision [IoU, recall, size] and recall [IoU, size], with -1 for a size that has no objects.

    truths, found: one class's annotations and detections in COCO's format. params: the evaluator's parameters.
    """
    ranked, overlaps = _ranked_overlaps(truths, found, params)
    precision = np.full((len(params.iouThrs), len(params.recThrs), len(params.areaRng)), -1.0)
    recall = precision[:, 0].copy()
    crowds = [bool(each["iscrowd"]) for each in truths]
    for size, (least, most) in enumerate(params.areaRng):
        ignored = [
            bool(each["iscrowd"]) or each.get("num_keypoints") == 0 or not least <= each["area"] <= most
            for each in truths
        ]
        if not (objects := ignored.count(False)):
            continue
        # A detection prefers an object that counts, then the larger overlap, then the later object.
        choices = [sorted(own, key=lambda pair: (ignored[pair[0]], -pair[1], -pair[0])) for own in overlaps]
        unmatched = [_WRONG if least <= each["area"] <= most else _IGNORED for each in ranked]
        for row, threshold in enumerate(params.iouThrs.tolist()):
            outcomes, taken = np.array(unmatched, int), set()
            for rank, own in enumerate(choices):
                for index, overlap in own:
                    if overlap >= threshold and (crowds[index] or index not in taken):
                        taken.add(index)
                        outcomes[rank] = _IGNORED if ignored[index] else _RIGHT
                        break
            right = outcomes[outcomes != _IGNORED].cumsum()
            best_from_here = np.maximum.accumulate((right / np.arange(1, len(right) + 1))[::-1])[::-1]
            precision[row, :, size] = np.append(best_from_here, 0)[np.searchsorted(right / objects, params.recThrs)]
            recall[row, size] = right.max(initial=0) / objects
    return precision, recall


def _ranked_overlaps(truths: Sequence[dict], found: Sequence[dict], params: Any) -> tuple[list[dict], Overlaps]:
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
