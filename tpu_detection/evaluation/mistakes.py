"""What a model gets wrong at one score threshold: misses, false positives and confused classes.

A detection finds an object when their boxes overlap by `LEAST_OVERLAP` or more.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tpu_detection.core.records import Annotation, Detection, Record, Split
from tpu_detection.core.thresholds import DEFAULT_THRESHOLD
from tpu_detection.evaluation.metrics import Detections, pair_with_records, xywh
from tpu_detection.evaluation.overlaps import Overlaps, box_overlaps
from tpu_detection.evaluation.tally import Tally
from tpu_detection.process.garbage import collector_paused

BACKGROUND = 0
FALSE_POSITIVE, IN_A_CROWD = -1, -2


@dataclass(frozen=True)
class ImageMistakes:
    record: Record
    detections: list[Detection]
    """The detections that score above the threshold."""
    pairs: Counter[tuple[int, int]]
    """How often each (true label, predicted label) occurs."""
    mean_iou: float
    """The mean IoU of the correct detections, or 1 if there are none."""
    partners: list[int]
    """The index of each detection's object in the record's annotations, or else FALSE_POSITIVE or IN_A_CROWD."""

    @property
    def missed(self) -> int:
        return sum(count for (_, predicted), count in self.pairs.items() if predicted == BACKGROUND)

    @property
    def false_positives(self) -> int:
        return sum(count for (true, _), count in self.pairs.items() if true == BACKGROUND)

    @property
    def total(self) -> int:
        return sum(count for (true, predicted), count in self.pairs.items() if true != predicted)


@dataclass(frozen=True)
class Mistakes:
    precision: np.ndarray
    """The precision over all classes at each of `tally.THRESHOLDS`, like `recall` and `f1`. NaN if nothing is kept."""
    recall: np.ndarray
    f1: np.ndarray
    threshold: float | None
    """The threshold with the best F1, or None if no detection is correct."""
    images: list[ImageMistakes]
    """Each image's mistakes at that threshold or at those that were given, with the worst image first."""
    confusion: Counter[tuple[int, int]]


@collector_paused()
def tally_classes(split: Split, detections: Detections) -> list[Tally]:
    """Sort each class's detections into right and wrong ones. Those inside a crowd are neither."""
    scores, objects = defaultdict[tuple[int, bool], list[float]](list), Counter[int]()
    for record, found in pair_with_records(split, detections):
        matching = _Matching(record, found)
        objects.update(each.label for each in matching.objects)
        rows = zip(matching.detections, (matching.found >= 0).tolist(), matching.ignored.tolist(), strict=True)
        for each, is_right, is_ignored in rows:
            if not is_ignored:
                scores[each.label, is_right].append(each.score)
    labels = range(1, len(split.classes) + 1)
    return [Tally(np.sort(scores[label, True]), np.sort(scores[label, False]), objects[label]) for label in labels]


@collector_paused()
def find_mistakes(split: Split, detections: Detections, thresholds: Sequence[float] | None = None) -> Mistakes:
    """Find the mistakes at each class's threshold, or by default at the one threshold with the best F1."""
    pooled = Tally.pooled(tally_classes(split, detections))
    best = pooled.best_f1()
    thresholds = thresholds or [best or DEFAULT_THRESHOLD] * len(split.classes)
    images = [
        _Matching(record, [each for each in found if each.score > thresholds[each.label - 1]]).mistakes()
        for record, found in pair_with_records(split, detections)
    ]
    return Mistakes(
        *pooled.curves(),
        threshold=best,
        images=sorted(images, key=lambda image: (-image.total, image.mean_iou)),
        confusion=Counter(pair for image in images for pair in image.pairs.elements()),
    )


class _Matching:
    """One image's detections, best first, each paired with an object of its class as COCO pairs them."""

    def __init__(self, record: Record, detections: Sequence[Detection]) -> None:
        self.record = record
        self.detections = sorted(detections, key=lambda each: -each.score)
        self.objects = [each for each in record.annotations if not each.crowd]
        crowds = [each for each in record.annotations if each.crowd]
        # Other classes' objects are kept too, since a leftover detection on one is a confusion.
        self.overlaps = _overlaps(self.detections, self.objects)
        self.found = _match(self._of_the_same_class(self.overlaps, self.objects), taken=set())
        in_crowd = self._of_the_same_class(_overlaps(self.detections, crowds), crowds)
        self.ignored = (self.found < 0) & np.array([bool(own) for own in in_crowd], bool)

    def _of_the_same_class(self, overlaps: Overlaps, objects: Sequence[Annotation]) -> Overlaps:
        rows = zip(self.detections, overlaps, strict=True)
        return [own and [pair for pair in own if objects[pair[0]].label == each.label] for each, own in rows]

    def mistakes(self) -> ImageMistakes:
        found, ignored = self.found, self.ignored
        correct = found >= 0
        leftover = [[] if is_done else own for own, is_done in zip(self.overlaps, correct | ignored, strict=True)]
        paired = np.where(correct, found, _match(leftover, taken=set(found[correct].tolist())))
        pairs = Counter(
            (self.objects[index].label if index >= 0 else BACKGROUND, each.label)
            for each, index, skip in zip(self.detections, paired, ignored, strict=True)
            if not skip
        )
        seen = set(paired.tolist())
        pairs.update((each.label, BACKGROUND) for i, each in enumerate(self.objects) if i not in seen)
        ious = [dict(self.overlaps[row])[found[row]] for row in np.flatnonzero(correct)]
        mean_iou = float(np.mean(ious)) if ious else 1.0
        places = [place for place, each in enumerate(self.record.annotations) if not each.crowd]
        partners = [
            IN_A_CROWD if skip else places[index] if index >= 0 else FALSE_POSITIVE
            for index, skip in zip(paired, ignored, strict=True)
        ]
        return ImageMistakes(self.record, self.detections, pairs, mean_iou, partners)


def _overlaps(detections: Sequence[Detection], objects: Sequence[Annotation]) -> Overlaps:
    boxes = [xywh(each.box) for each in detections], [xywh(each.box) for each in objects]
    return box_overlaps(*boxes, [each.crowd for each in objects])


def _match(overlaps: Overlaps, taken: set[int]) -> np.ndarray:
    """Give each detection in turn the index of the unmatched object that it overlaps most, or -1."""
    found = np.full(len(overlaps), -1)
    for row, own in enumerate(overlaps):
        if free := [(-overlap, index) for index, overlap in own if index not in taken]:
            found[row] = index = min(free)[1]
            taken.add(index)
    return found
