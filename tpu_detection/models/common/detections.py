"""Turn scored candidates into final detections."""

import torch

from tpu_detection.backend import constant
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.errors import InputError
from tpu_detection.models.detector import Detector
from tpu_detection.ops.boxes import fill_padding
from tpu_detection.ops.select import take
from tpu_detection.ops.suppression import nms_top
from tpu_detection.ops.top_k import top_k


def best_detections(candidates: Instances, iou_threshold: float, limit: int) -> Instances:
    """Run NMS within each class, and return the `limit` best survivors, best first."""
    boxes, valid, labels, scores = candidates[:4]
    assert labels is not None and scores is not None
    index = nms_top(boxes.detach(), scores.detach(), valid, labels, iou_threshold, limit)
    valid = index < constant(scores.shape[1], index)
    index = torch.where(valid, index, 0)
    scores = torch.where(valid, take(scores, index), 0)
    return Instances(fill_padding(take(boxes, index), valid), valid, take(labels, index), scores)


def checked_detections(model: Detector, images: ImageBatch) -> Instances:
    found = model(images)
    if not isinstance(found, Instances) or found.labels is None or found.scores is None:
        raise InputError(f"{type(model).__name__}.detect must return Instances with boxes, valid, labels and scores.")
    return found


def detect_objects(model: Detector, images: ImageBatch) -> Instances:
    """Return the model's detections without those of label 0, which no run trains as a class."""
    found = checked_detections(model, images)
    assert found.labels is not None and found.scores is not None
    if not model.outputs.predicts_label_zero:
        return found
    valid = found.valid & (found.labels != constant(0, found.labels))
    scores, order = top_k(torch.where(valid, found.scores, -1.0), valid.shape[1])
    moved = Instances._make(None if field is None else take(field, order) for field in found)
    return moved._replace(valid=scores >= constant(0, scores), scores=scores.clamp(min=0))
