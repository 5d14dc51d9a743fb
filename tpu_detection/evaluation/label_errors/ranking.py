"""Rank the places where a model disagrees with the labels, with the likeliest label error first.

A disagreement is suspicious as far as the model is usually right in such a case, and the split itself shows how often
that is. So a class that the model has not learnt gives no suspects. Every task is judged by its boxes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tpu_detection.core.records import Annotation, Box, Detection, Record, Split
from tpu_detection.evaluation.label_errors.calibration import Calibration, groups
from tpu_detection.evaluation.label_errors.touching import areas, boxes_of, touching
from tpu_detection.evaluation.metrics import Detections, pair_with_records
from tpu_detection.evaluation.overlaps import LEAST_OVERLAP
from tpu_detection.process.garbage import collector_paused

Kind = Literal["no label", "never found", "disputed class", "disputed box"]

_CONFIDENT = 1 / 3
"""The least calibrated score of a confident detection. It is below a half, since missing labels lower every score."""
_UNSEEN = 0.1
"""A detection with a lower calibrated score counts as none."""
_NEAR = 0.25
"""The least IoU at which a detection and a label that have no better partner are taken for one object."""
_PART = 0.8
"""A detection with this share of its area inside a better one of its class is a part of that object."""
_PEERS = 10
"""The number of labels that share a trait, such as a size, at which they count as much as those of the class."""
_INVENTED = 0.25
"""The weight of a doubt that no detection backs. People overlook objects more often than they invent them."""


@dataclass(frozen=True)
class Suspect:
    kind: Kind
    suspicion: float
    """From 0 to 1. It orders the suspects, and is not a probability."""
    record: Record
    annotation: Annotation | None
    """The label in doubt, or None if one seems to be missing."""
    detection: Detection | None
    """What the model sees there, or None if it sees nothing."""

    @property
    def box(self) -> Box:
        subject = self.annotation or self.detection
        assert subject is not None
        return subject.box


@collector_paused()
def rank_label_errors(split: Split, detections: Detections) -> list[Suspect]:
    """Return the likely label errors, with the likeliest first. An object appears at most once."""
    if not (images := [_Image(record, found) for record, found in pair_with_records(split, detections)]):
        return []
    labels = np.concatenate([image.labels for image in images])
    support = np.concatenate([image.support for image in images])
    seen = support > 0
    scores = np.concatenate([support[seen], *(image.stray_scores for image in images)])
    calibrated = Calibration(
        labels=np.concatenate([labels[seen], *(image.stray_labels for image in images)]),
        scores=scores,
        has_label=np.arange(len(scores)) < seen.sum(),
        labelled_classes=np.unique(labels),
        count=len(split.classes),
    )
    shares = _share_found_as_weakly(labels, np.hstack([image.traits for image in images]), support)
    by_image = zip(images, np.split(shares, np.cumsum([len(image.objects) for image in images])[:-1]), strict=True)
    suspects = [each for image, usual in by_image for each in image.suspects(calibrated, usual)]
    return sorted(suspects, key=lambda each: -each.suspicion)


def _share_found_as_weakly(labels: np.ndarray, traits: np.ndarray, support: np.ndarray) -> np.ndarray:
    """Return, for each label, the share of the others of its class that the model finds no better.

    The share among those with one of its traits counts instead if it is larger: a model that misses most small objects
    says little by missing one more.
    """

    def share(keys: np.ndarray, prior: np.ndarray, weight: float) -> np.ndarray:
        shares = np.zeros(len(keys))
        for rows in groups(keys):
            others = np.searchsorted(np.sort(support[rows]), support[rows], side="right") - 1
            shares[rows] = (others + weight * prior[rows]) / (len(rows) - 1 + weight)
        return shares

    of_class = share(labels, np.full(len(labels), 0.5), 2)
    return np.max([of_class, *(share(trait, of_class, _PEERS) for trait in traits)], axis=0)


def _traits(objects: Sequence[Annotation], record: Record) -> np.ndarray:
    """Return [2, objects]: the bands of size, and of how much other objects cover each. Both make an object hard."""
    sides = np.sqrt(areas(boxes_of(objects)) / (record.height * record.width))
    rows, columns, _, inside = touching(objects, objects)
    covered = np.bincount(rows, inside * (rows != columns), minlength=len(objects)).clip(0, 1)
    return np.floor([np.log2(sides), 4 * covered])


class _Image:
    """One image's labels, and its strays: the detections that no label of their class accounts for.

    `support` is each label's best score in its own class, or 0.
    """

    def __init__(self, record: Record, detections: Sequence[Detection]) -> None:
        labels = np.array([each.label for each in record.annotations], int)
        is_crowd = np.array([each.crowd for each in record.annotations], bool)
        found_labels = np.array([each.label for each in detections], int)
        scores = np.array([each.score for each in detections], float)
        rows, columns, iou, inside = touching(detections, record.annotations)
        alike = found_labels[rows] == labels[columns]
        on_object = alike & ~is_crowd[columns] & (iou >= LEAST_OVERLAP)
        support = np.zeros(len(labels))
        np.maximum.at(support, columns[on_object], scores[rows[on_object]])
        in_crowd = is_crowd[columns] & (inside >= LEAST_OVERLAP)
        is_part = (inside >= _PART) & (support[columns] >= scores[rows])
        strays = np.setdiff1d(np.arange(len(detections)), rows[on_object | (alike & (in_crowd | is_part))])

        self.record, self.objects = record, [each for each in record.annotations if not each.crowd]
        self.labels, self.support, self.traits = labels[~is_crowd], support[~is_crowd], _traits(self.objects, record)
        self.strays = [detections[row] for row in strays]
        self.stray_labels, self.stray_scores = found_labels[strays], scores[strays]

    def suspects(self, calibrated: Calibration, usual: np.ndarray) -> Iterator[Suspect]:
        """Yield the image's suspects. `usual` is `_share_found_as_weakly` for its labels."""
        own, confidence = calibrated(self.labels, self.support), calibrated(self.stray_labels, self.stray_scores)
        rivals, unlabelled = self._assign(own, confidence)
        for row in unlabelled:
            yield Suspect("no label", float(confidence[row]), self.record, None, self.strays[row])
        doubts = (1 - own) * (1 - usual) / usual
        for at, (label, doubt) in enumerate(zip(self.objects, doubts.tolist(), strict=True)):
            if at in rivals:
                # The odds against the label grow with the model's confidence in what it sees instead.
                if (odds := doubt / float(1 - confidence[rivals[at]])) > 1:
                    rival = self.strays[rivals[at]]
                    kind: Kind = "disputed box" if rival.label == label.label else "disputed class"
                    yield Suspect(kind, odds / (1 + odds), self.record, label, rival)
            elif own[at] < _UNSEEN and doubt > 1:
                yield Suspect("never found", _INVENTED * doubt / (1 + _INVENTED * doubt), self.record, label, None)

    def _assign(self, own: np.ndarray, confidence: np.ndarray) -> tuple[dict[int, int], list[int]]:
        """Return the stray that disputes each label that has one, and the confident strays that lie on no label."""
        distinct = self._distinct(confidence)
        neighbours: list[list[tuple[float, int]]] = [[] for _ in distinct]
        rows, columns, ious, _ = touching([self.strays[row] for row in distinct], self.objects)
        for pair in np.flatnonzero(ious >= _NEAR):
            neighbours[rows[pair]].append((ious[pair], columns[pair]))

        def disputes(row: int, at: int, iou: float) -> bool:
            is_unseen, is_confident = own[at] < _UNSEEN, confidence[row] >= _CONFIDENT
            if iou >= LEAST_OVERLAP:
                return is_unseen or (is_confident and confidence[row] > own[at])
            return is_unseen and is_confident and self.labels[at] == self.stray_labels[row]

        rivals: dict[int, int] = {}
        unlabelled = []
        for row, near in zip(distinct, neighbours, strict=True):
            if disputed := [(iou, at) for iou, at in near if at not in rivals and disputes(row, at, iou)]:
                rivals[max(disputed)[1]] = row
            elif confidence[row] >= _CONFIDENT and all(iou < LEAST_OVERLAP for iou, _ in near):
                unlabelled.append(row)
        return rivals, unlabelled

    def _distinct(self, confidence: np.ndarray) -> list[int]:
        """Return the strays, best first, without faint ones and those that repeat a better one under any class."""
        order = np.argsort(-confidence, kind="stable")[: np.count_nonzero(confidence >= _UNSEEN)]
        ranked, labels = [self.strays[row] for row in order], self.stray_labels[order]
        rows, columns, iou, inside = touching(ranked, ranked)
        repeats = (columns < rows) & ((iou >= LEAST_OVERLAP) | ((inside >= _PART) & (labels[rows] == labels[columns])))
        kept = np.ones(len(order), bool)
        for row, better in sorted(zip(rows[repeats].tolist(), columns[repeats].tolist(), strict=True)):
            kept[row] &= not kept[better]
        return order[kept].tolist()
