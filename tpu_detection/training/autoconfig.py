"""Choose settings from the data: all of them without a config, and otherwise those that it leaves open."""

import logging
import math
from typing import Any

import numpy as np

from tpu_detection.config import Config, parse_config
from tpu_detection.core.canvas import Size, default_canvases, resized_size, round_up, smallest_canvas
from tpu_detection.core.records import Record
from tpu_detection.data.loading.examples import training_objects
from tpu_detection.data.training_data import TrainingData
from tpu_detection.errors import InputError
from tpu_detection.models import pretrained
from tpu_detection.models.build import model_canvases

logger = logging.getLogger(__name__)

_DETECTORS = {"box": "fasterrcnn", "mask": "maskrcnn", "keypoint": "keypointrcnn"}
_SMALL_OBJECT = 32
"""Pixels a side: the smallest anchor."""
_STEPS_AN_EPOCH = 16
_SHORT_RUN = 2000
"""Steps. Below this, compiling a second canvas for a TPU is not expected to pay."""


def choose_config(data: TrainingData, device: str, chips: int = 1) -> Config:
    count = len(data.train.records)
    if device in ("tpu", "cuda"):
        model = _large_model(data)
        # More images a chip would leave a small set only a few steps an epoch.
        per_chip = max(each for each in (1, 2, 4) if each == 1 or count >= _STEPS_AN_EPOCH * each * chips)
        batch_size = max(per_chip * chips, 2)
        # The rate grows with the batch up to 4 images, and by its root beyond: 16 get torchvision's 0.02.
        rate = min(0.0025 * batch_size, 0.005 * math.sqrt(batch_size))
        epochs, least_steps, most_steps = 12, 500, 90_000
    else:
        model = _small_model(data)
        batch_size = max(chips, 2)
        rate, epochs, least_steps, most_steps = 0.01, 6, 300, 3000
    steps_per_epoch = math.ceil(count / batch_size)
    steps = min(max(epochs * steps_per_epoch, least_steps), most_steps)
    epochs = max(round(steps / steps_per_epoch), 1)
    settings: dict[str, Any] = {
        "model": model,
        "train": {"batch_size": batch_size, "epochs": epochs, "eval_every": math.ceil(epochs / 3)},
        "optimizer": {"lr": round(rate, 4), "clip_norm": 10},
        "schedule": {"warmup_steps": min(max(steps // 20, 50), 1000)},
    }
    if device == "tpu" and steps < _SHORT_RUN:
        sizes = model["options"]["min_size"], model["options"]["max_size"]
        resized = [resized_size((r.height, r.width), *sizes) for r in data.train.records + data.val.records]
        settings["data"] = {"canvases": [smallest_canvas(resized, default_canvases(*sizes))]}
    return parse_config(settings, "The chosen settings")


def count_classes(config: Config, data: TrainingData) -> int:
    """The model's outputs: the data's classes and the background."""
    needed, given = len(data.train.classes) + 1, config.model.num_classes
    if given is not None and given < needed:
        beyond = (
            f" {record.path} has label {each.label} ({data.train.classes[each.label - 1]!r})."
            for record in data.train.records + data.val.records
            for each in record.annotations
            if each.label >= given
        )
        raise InputError(
            f"model.num_classes is {given}, which allows labels up to {given - 1}, but the data has "
            f"{needed - 1} classes.{next(beyond, '')} Set it to {needed}, which counts the background, "
            "or remove it."
        )
    if given is not None and given > needed:
        logger.warning("model.num_classes is %d, but the data needs %d. The model gets %d.", given, needed, needed)
    return needed


def fit_to_data(config: Config, model: Any, data: TrainingData) -> Config:
    """The config with its classes, canvases and slots filled in."""
    slots = config.data.object_slots
    if slots is None or slots < data.most_objects:
        if slots is not None:
            logger.warning(
                "data.object_slots is %d, but an image has %d objects: raising it.", slots, data.most_objects
            )
        slots = round_up(data.most_objects, 8)
    return config.updated(
        model={"num_classes": len(data.train.classes) + 1},
        data={"canvases": model_canvases(config, model), "object_slots": slots},
    )


def own_canvas(record: Record, config: Config, model: Any) -> Size:
    size = resized_size((record.height, record.width), max(model.transform.min_size), model.transform.max_size)
    try:
        return smallest_canvas([size], model_canvases(config, model))
    except InputError as error:
        raise InputError(f"{record.path} does not fit data.canvases. {error}") from None


def _small_model(data: TrainingData) -> dict[str, Any]:
    """A ResNet-18 with few proposals, which a CPU can train."""
    crowding = round_up(data.most_objects + data.most_objects // 4, 20)
    proposals = max(100, 3 * crowding)
    return {
        "name": _DETECTORS[data.task],
        "backbone": "resnet18",
        # At full width the keypoint head costs seven times the mask head.
        "channels": 96 if data.task == "keypoint" else None,
        "weights_backbone": "timm/resnet18.a1_in1k",
        "options": {
            **_sizes(data, (256, 384, 512)),
            "rpn_pre_nms_top_n_train": proposals + 400,
            "rpn_post_nms_top_n_train": proposals + 200,
            "rpn_pre_nms_top_n_test": proposals + 200,
            "rpn_post_nms_top_n_test": proposals,
            "box_batch_size_per_image": 64,
            "box_detections_per_img": crowding,
        },
    }


def _large_model(data: TrainingData) -> dict[str, Any]:
    """torchvision's ResNet-50 detector with its COCO weights."""
    options = _sizes(data, (800,))
    if data.most_objects > 100:
        detections = round_up(data.most_objects, 100)
        options |= {
            "box_detections_per_img": detections,
            "rpn_post_nms_top_n_test": max(1000, 2 * detections),
        }
    model = {"name": f"{_DETECTORS[data.task]}_resnet50_fpn", "options": options}
    from_coco = model | {"weights": "COCO_V1"}
    try:
        pretrained.download(pretrained.detector_weights(parse_config({"model": from_coco}, "The model").model))
    except InputError as error:
        logger.warning("Starting from an ImageNet backbone, as COCO weights are out of reach: %s", error.__cause__)
        return model | {"weights_backbone": "timm/resnet50.a1_in1k"}
    return from_coco


def _sizes(data: TrainingData, candidates: tuple[int, ...]) -> dict[str, int]:
    """The first candidate at which most objects are not small, without enlarging the typical image."""
    records = data.train.records
    relative_sides = [
        math.sqrt((each.box[2] - each.box[0]) * (each.box[3] - each.box[1])) / min(record.height, record.width)
        for record in records
        for each in training_objects(record)
    ]
    wanted = _SMALL_OBJECT / float(np.quantile(relative_sides, 0.25))
    stored = float(np.median([min(record.height, record.width) for record in records]))
    min_size = next((size for size in candidates if size >= wanted), candidates[-1])
    min_size = min(min_size, round_up(math.ceil(max(stored, wanted, 128)), 32))
    aspect = float(np.median([max(r.height, r.width) / min(r.height, r.width) for r in records]))
    return {"min_size": min_size, "max_size": round_up(round(min_size * min(aspect, 5 / 3)), 32)}
