"""COCO's verdict on each detection. The evaluator keeps these to itself, and a bootstrap needs them."""

from dataclasses import dataclass

import numpy as np

from tpu_detection.core.specs import Task
from tpu_detection.evaluation.crowded import match, ranked_overlaps
from tpu_detection.evaluation.metrics import class_evaluators, detection_limit, limit_for, pair_with_records
from tpu_detection.evaluation.outcome import Outcome
from tpu_detection.process.garbage import collector_paused


@dataclass(frozen=True)
class Matches:
    """One class's objects, and its detections in COCO's order. An image is given by its place among the records."""

    objects: np.ndarray
    """The image of each object that counts."""
    images: np.ndarray
    """The image of each detection."""
    scores: np.ndarray
    outcomes: np.ndarray
    """RIGHT, WRONG or IGNORED, as [IoU thresholds, detections]."""


@collector_paused()
def class_matches(outcome: Outcome, task: Task, max_detections: int | None = None) -> dict[int, Matches]:
    """Match the detections as `metrics.score` does for objects of all sizes. Return the matches by label."""
    truth, pairs = outcome.truth, pair_with_records(outcome.truth, outcome.detections)
    limit = limit_for(task, max_detections or detection_limit(truth, outcome.tasks))
    by_id = {record.image_id: place for place, record in enumerate(truth.records)}
    places = {number: by_id[record.image_id] for number, (record, _) in enumerate(pairs, 1)}
    matches = {}
    for label, truths, found, evaluator in class_evaluators(truth, pairs, task, limit):
        ranked, overlaps = ranked_overlaps(truths, found, evaluator.params)
        counted, outcomes = match(truths, ranked, overlaps, evaluator.params, size=0)
        objects, images = (np.array([places[each["image_id"]] for each in side], int) for side in (counted, ranked))
        matches[label] = Matches(objects, images, np.array([each["score"] for each in ranked], float), outcomes)
    return matches
