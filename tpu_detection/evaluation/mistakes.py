"""What a model gets wrong at one score threshold: misses, false alarms and confused classes.

A detection finds an object when their boxes overlap by `MATCH_IOU` or more.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pycocotools import mask as coco_mask

from tpu_detection.core.records import Detection, Record, Split
from tpu_detection.evaluation.metrics import Detections, pair_with_records, xywh

MATCH_IOU = 0.5
THRESHOLDS = np.arange(1, 100) / 100
BACKGROUND = 0
FALSE_ALARM, IN_A_CROWD = -1, -2


@dataclass(frozen=True)
class ImageMistakes:
    record: Record
    detections: list[Detection]
    """Those above the threshold."""
    pairs: Counter[tuple[int, int]]
    """How often each (true label, predicted label) occurs."""
    mean_iou: float
    """Of the correct detections; 1 if there are none."""
    partners: list[int]
    """For each detection, its object's place in the record's annotations, or else FALSE_ALARM or IN_A_CROWD."""

    @property
    def missed(self) -> int:
        return sum(count for (_, predicted), count in self.pairs.items() if predicted == BACKGROUND)

    @property
    def false_alarms(self) -> int:
        return sum(count for (true, _), count in self.pairs.items() if true == BACKGROUND)

    @property
    def total(self) -> int:
        return sum(count for (true, predicted), count in self.pairs.items() if true != predicted)


@dataclass(frozen=True)
class Mistakes:
    precision: np.ndarray
    """Over all classes, at each of `THRESHOLDS`, as are `recall` and `f1`. NaN where nothing is left."""
    recall: np.ndarray
    f1: np.ndarray
    threshold: float | None
    """The one with the best F1. None if no detection is correct."""
    images: list[ImageMistakes]
    """At that threshold, worst first."""
    confusion: Counter[tuple[int, int]]


def find_mistakes(split: Split, detections: Detections) -> Mistakes:
    matchings = [_Matching(record, found) for record, found in pair_with_records(split, detections)]
    correct, kept = np.zeros((2, len(THRESHOLDS)))
    for matching in matchings:
        above = matching.scores[:, None] > THRESHOLDS
        correct += above[matching.found >= 0].sum(axis=0)
        kept += above[~matching.excused].sum(axis=0)
    objects = sum(len(matching.objects) for matching in matchings)
    f1 = 2 * correct / np.maximum(kept + objects, 1)
    # The middle of a plateau is the choice least likely to tip on new images.
    best = THRESHOLDS[f1 == f1.max()]
    threshold = float(best[len(best) // 2])
    images = [matching.mistakes(threshold) for matching in matchings]
    confusion: Counter[tuple[int, int]] = Counter()
    for image in images:
        confusion.update(image.pairs)
    return Mistakes(
        precision=correct / np.where(kept > 0, kept, np.nan),
        recall=correct / max(objects, 1),
        f1=f1,
        threshold=threshold if f1.any() else None,
        images=sorted(images, key=lambda image: (-image.total, image.mean_iou)),
        confusion=confusion,
    )


class _Matching:
    """One image's detections, best first, each paired with an object of its class as COCO pairs them."""

    def __init__(self, record: Record, detections: Sequence[Detection]) -> None:
        self.record = record
        self.detections = sorted(detections, key=lambda each: -each.score)
        self.scores = np.array([each.score for each in self.detections])
        self.objects = [each for each in record.annotations if not each.crowd]
        crowds = [each for each in record.annotations if each.crowd]
        self.iou = _overlap(self.detections, self.objects, crowd=False)
        self.found = _match(self.iou * _same_label(self.detections, self.objects))
        in_crowd = _overlap(self.detections, crowds, crowd=True) * _same_label(self.detections, crowds)
        self.excused = (self.found < 0) & (in_crowd >= MATCH_IOU).any(axis=1)

    def mistakes(self, threshold: float) -> ImageMistakes:
        # Matching goes in order of score, so the best detections keep their pairs at any threshold.
        kept = int((self.scores > threshold).sum())
        found, excused, iou = self.found[:kept], self.excused[:kept], self.iou[:kept]
        correct = found >= 0
        leftover = iou * (~correct & ~excused)[:, None]
        leftover[:, found[correct]] = 0
        paired = np.where(correct, found, _match(leftover))
        pairs = Counter(
            (self.objects[index].label if index >= 0 else BACKGROUND, each.label)
            for each, index, skip in zip(self.detections, paired, excused, strict=False)
            if not skip
        )
        pairs.update((each.label, BACKGROUND) for i, each in enumerate(self.objects) if i not in paired)
        mean_iou = float(iou[correct, found[correct]].mean()) if correct.any() else 1.0
        places = [place for place, each in enumerate(self.record.annotations) if not each.crowd]
        partners = [
            IN_A_CROWD if skip else places[index] if index >= 0 else FALSE_ALARM
            for index, skip in zip(paired, excused, strict=True)
        ]
        return ImageMistakes(self.record, self.detections[:kept], pairs, mean_iou, partners)


def _overlap(detections: Sequence, objects: Sequence, crowd: bool) -> np.ndarray:
    """[detections, objects] IoU, or for crowds the part of each detection that lies inside."""
    if not detections or not objects:
        return np.zeros((len(detections), len(objects)))
    boxes = (np.array([xywh(each.box) for each in group], float) for group in (detections, objects))
    return coco_mask.iou(*boxes, [crowd] * len(objects))


def _same_label(detections: Sequence, objects: Sequence) -> np.ndarray:
    return np.equal.outer([each.label for each in detections], [each.label for each in objects])


def _match(iou: np.ndarray) -> np.ndarray:
    """For each row in turn, the free column that it overlaps most, or -1."""
    found, free = np.full(len(iou), -1), np.ones(iou.shape[1], bool)
    for row in np.flatnonzero((iou >= MATCH_IOU).any(axis=1)):
        overlaps = iou[row] * free
        if overlaps.max() >= MATCH_IOU:
            found[row] = overlaps.argmax()
            free[found[row]] = False
    return found
