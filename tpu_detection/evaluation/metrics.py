"""COCO's average precision and recall for boxes, masks and keypoints."""

import logging
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from faster_coco_eval import COCO
from pycocotools import mask as coco_mask

from tpu_detection.core import rle
from tpu_detection.core.canvas import round_up
from tpu_detection.core.records import Annotation, Box, Detection, Record, Split
from tpu_detection.core.specs import Task
from tpu_detection.errors import InputError
from tpu_detection.evaluation.crowded import crowded_curves, is_crowded
from tpu_detection.evaluation.evaluator import Evaluator
from tpu_detection.process.garbage import collector_paused
from tpu_detection.wording import counted

logger = logging.getLogger(__name__)

Detections = Mapping[Any, Sequence[Detection]]
"""Each image's detections by its id. An image that is left out has no detections."""

COCO_MAX_DETECTIONS = 100
_COCO_MAX_POSES = 20
_COCO_KEYPOINTS = 17
_MEAN_COCO_SIGMA = 0.067
_IOU_TYPES: dict[str, Any] = {"box": "bbox", "mask": "segm", "keypoint": "keypoints"}
_IOU_50, _IOU_75 = 0, 5


@dataclass(frozen=True)
class Scores:
    summary: dict[str, float]
    """`box_ap`, `box_ap50`, `box_ap_small` and so on, 0 to 100. A size with no objects is absent."""
    precision: dict[str, np.ndarray]
    """Each task's [10 IoU thresholds, 101 recalls, classes] in 0..1, with NaN for a class with no objects."""

    def class_ap(self, task: str) -> np.ndarray:
        return 100 * self.precision[task].mean(axis=(0, 1))


@collector_paused()
def score(split: Split, detections: Detections, tasks: Sequence[Task], max_detections: int | None = None) -> Scores:
    """Score every image of `split` once.

    max_detections: the most detections per class and image that are scored, by default `detection_limit`. When it is
    COCO's 100, keypoints use COCO's limit of 20.
    """
    if max_detections is None:
        max_detections = detection_limit(split, tasks)
        if max_detections != COCO_MAX_DETECTIONS:
            logger.info("The images are crowded, so up to %d detections per class are scored.", max_detections)
    if max_detections < 1:
        raise InputError(f"max_detections is {max_detections}. It must be at least 1.")
    if not (pairs := pair_with_records(split, detections)):
        raise InputError("No image is left to score. Restore or fix the validation images.")
    if not _has_objects(split):
        logger.warning("The images that are scored have no labelled objects, so every AP is given as 0.")
    summary: dict[str, float] = {}
    precision: dict[str, np.ndarray] = {}
    for task in tasks:
        limit = limit_for(task, max_detections)
        if (most := _max_objects_per_class(split, task)) > limit:
            logger.warning(
                f"An image has {most} objects of one class, but the limit is {counted(limit, 'detection')} per "
                f"class, so {task} AP cannot reach 100. Leave out --max-detections to score them all."
            )
        curves, recall, sizes = _evaluate(split, pairs, task, limit)
        # COCO marks a class with no objects by -1.
        curves, recall = np.where(curves < 0, np.nan, curves), np.where(recall < 0, np.nan, recall)
        precision[task] = curves[..., 0]
        summary |= _summarise(task, curves, recall, sizes)
    return Scores(summary, precision)


def detection_limit(split: Split, tasks: Sequence[Task]) -> int:
    """Return COCO's limit, or more if an image has too many objects. It depends on the labels, never on the model."""
    most = {task: _max_objects_per_class(split, task) for task in tasks}
    if all(count <= limit_for(task, COCO_MAX_DETECTIONS) for task, count in most.items()):
        return COCO_MAX_DETECTIONS
    return 2 * round_up(max(most.values()), COCO_MAX_DETECTIONS)


def require_objects(split: Split, way_out: str) -> None:
    if split.records and not _has_objects(split):
        raise InputError(
            f"The images to score, such as {split.records[0].path}, have no labelled object, so they have no AP. "
            f"{way_out}"
        )


def pair_with_records(split: Split, detections: Detections) -> list[tuple[Record, Sequence[Detection]]]:
    """Pair each record with its detections, in order of id, which is how pycocotools breaks ties between scores."""
    # A tensor hashes by identity, so an id held in one would match nothing.
    by_id = {key if isinstance(key, str) else operator.index(key): found for key, found in detections.items()}
    if len(by_id) < len(detections):
        raise InputError("The detections name one image twice. Give each image one list of detections.")
    if unknown := by_id.keys() - {record.image_id for record in split.records}:
        raise InputError(
            f"There are detections for image {min(unknown, key=str)!r}, which is not among the images that "
            "are scored. Key the detections by the data set's own image ids."
        )
    records = sorted(split.records, key=lambda record: (isinstance(record.image_id, str), record.image_id))
    return [(record, by_id.get(record.image_id, ())) for record in records]


def xywh(box: Box) -> list[float]:
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def _evaluate(
    split: Split, pairs: Sequence[tuple[Record, Sequence[Detection]]], task: Task, limit: int
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return precision [IoU, recall, class, size], recall [IoU, class, size], and the sizes' names."""
    curves = recall = None
    for label, truths, found, evaluator in class_evaluators(split, pairs, task, limit):
        if is_crowded(truths, found, limit):
            own = crowded_curves(truths, found, evaluator.params)
        else:
            evaluator.evaluate()
            evaluator.accumulate()
            precision, reached = (np.asarray(evaluator.eval[key])[..., 0, :, -1] for key in ("precision", "recall"))
            own = precision, reached
        sizes = evaluator.params.areaRngLbl
        if curves is None or recall is None:
            curves, recall = (np.full((*each.shape[:-1], len(split.classes), len(sizes)), -1.0) for each in own)
        curves[:, :, label - 1], recall[:, label - 1] = own
    assert curves is not None and recall is not None
    return curves, recall, sizes


def class_evaluators(
    split: Split, pairs: Sequence[tuple[Record, Sequence[Detection]]], task: Task, limit: int
) -> Iterator[tuple[int, list[dict], list[dict], Evaluator]]:
    """Yield each label that has objects, with its annotations and detections in COCO's format, and their evaluator.

    The evaluator's memory grows with images times classes, so each class is scored alone, on its own images.
    """
    # Everything is numbered afresh from 1: the evaluator takes no text ids, and reads id 0 as "unmatched".
    count, num_keypoints = len(split.classes), len(split.keypoints.names) if split.keypoints else 0
    truths, found = defaultdict(list), defaultdict(list)
    for image_id, (record, detections) in enumerate(pairs, 1):
        for item in record.annotations:
            truths[item.label].append((item, record, image_id))
        for each in detections:
            _check_detection(each, record, task, count)
            found[each.label].append((each, image_id))
    sigmas = _sigmas(split) if task == "keypoint" else None
    for label in sorted(truths) or [1]:
        sides = (
            [_truth(*each, task, num_keypoints) for each in truths[label]],
            [_result(*each, task) for each in found[label]],
        )
        ids = sorted({entry["image_id"] for side in sides for entry in side}) or [1]
        images = [{"id": key, "height": pairs[key - 1][0].height, "width": pairs[key - 1][0].width} for key in ids]
        for side in sides:
            for number, entry in enumerate(side, 1):
                entry["id"] = number
        indices = (COCO({"images": images, "annotations": side, "categories": [{"id": label}]}) for side in sides)
        evaluator = Evaluator(*indices, _IOU_TYPES[task], kpt_oks_sigmas=sigmas, print_function=logger.debug)
        evaluator.params.catIds, evaluator.params.maxDets = [label], [limit]
        yield label, *sides, evaluator


def _truth(annotation: Annotation, record: Record, image_id: int, task: Task, num_keypoints: int) -> dict:
    entry = {
        "image_id": image_id,
        "category_id": annotation.label,
        "bbox": xywh(annotation.box),
        "area": annotation.area,
        "iscrowd": int(annotation.crowd),
    }
    if task == "mask":
        segmentation = annotation.segmentation
        if not segmentation:
            # An object with only a box is treated as a crowd: it is never missed, and a mask on it is not wrong.
            x1, y1, x2, y2 = annotation.box
            segmentation, entry["iscrowd"] = [np.array([x1, y1, x2, y1, x2, y2, x1, y2], float)], 1
        entry["segmentation"] = rle.from_segmentation(segmentation, record.height, record.width)
    elif task == "keypoint":
        points = np.zeros((num_keypoints, 3)) if annotation.keypoints is None else annotation.keypoints
        entry["keypoints"] = points.ravel()
        entry["num_keypoints"] = int((points[:, 2] > 0).sum())
    return entry


def _check_detection(detection: Detection, record: Record, task: Task, num_classes: int) -> None:
    if not 1 <= detection.label <= num_classes:
        raise InputError(
            f"A detection in {record.path} has label {detection.label}, but the data set's labels are 1 to "
            f"{num_classes}. Score the model on data with the classes that it was trained on."
        )
    if {"box": detection.box, "mask": detection.mask, "keypoint": detection.keypoints}[task] is None:
        raise InputError(f"A detection in {record.path} has no {task}. Leave {task!r} out of the tasks.")


def _result(detection: Detection, image_id: int, task: Task) -> dict:
    entry: dict[str, Any] = {"image_id": image_id, "category_id": detection.label, "score": detection.score}
    if task == "box":
        entry["bbox"] = box = xywh(detection.box)
        entry["area"] = box[2] * box[3]
    elif task == "mask" and detection.mask is not None:
        entry["segmentation"] = detection.mask
        entry["area"] = float(coco_mask.area(detection.mask))
    elif task == "keypoint" and detection.keypoints is not None:
        entry["keypoints"] = detection.keypoints.ravel()
        x, y, _ = detection.keypoints.T.tolist()
        entry["area"] = (max(x) - min(x)) * (max(y) - min(y))
    return entry


def _sigmas(split: Split) -> list[float] | None:
    """Return each keypoint's sigma, or None to use COCO's own."""
    if split.keypoints is None:
        raise InputError("The data set has no keypoints to score against. Use its keypoint annotations.")
    if split.keypoints.sigmas is not None:
        return list(split.keypoints.sigmas)
    if len(split.keypoints.names) == _COCO_KEYPOINTS:
        return None
    logger.warning("The data set gives no keypoint sigmas, so each is %s, COCO's mean.", _MEAN_COCO_SIGMA)
    return [_MEAN_COCO_SIGMA] * len(split.keypoints.names)


def _has_objects(split: Split) -> bool:
    return any(not each.crowd for record in split.records for each in record.annotations)


def limit_for(task: Task, max_detections: int) -> int:
    return _COCO_MAX_POSES if task == "keypoint" and max_detections == COCO_MAX_DETECTIONS else max_detections


def _max_objects_per_class(split: Split, task: Task) -> int:
    """Return the largest number of scored objects of one class in one image."""

    def counts(each: Annotation) -> bool:
        return not each.crowd and (task != "keypoint" or (each.keypoints is not None and any(each.keypoints[:, 2])))

    images = (Counter(each.label for each in record.annotations if counts(each)) for record in split.records)
    return max((count for image in images for count in image.values()), default=0)


def _summarise(task: Task, curves: np.ndarray, recall: np.ndarray, sizes: Sequence[str]) -> dict[str, float]:
    """Average curves [IoU, recall, class, size] and recall [IoU, class, size]. Size 0 covers all sizes."""
    overall = {
        "ap": curves[..., 0],
        "ap50": curves[_IOU_50, ..., 0],
        "ap75": curves[_IOU_75, ..., 0],
        "ar": recall[..., 0],
    }
    by_size = {f"ap_{size}": curves[..., index] for index, size in enumerate(sizes) if index > 0}
    means = {
        name: 100 * float(np.nanmean(values))
        for name, values in (overall | by_size).items()
        if not np.isnan(values).all()
    }
    return {f"{task}_{name}": value for name, value in (dict.fromkeys(overall, 0.0) | means).items()}
