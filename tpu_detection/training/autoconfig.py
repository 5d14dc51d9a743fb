"""Choose settings from the data: all of them without a config, and otherwise those that it leaves open."""

import logging
import math
from typing import Any

import numpy as np

from tpu_detection.config import Config, ModelConfig, parse_config
from tpu_detection.core.canvas import round_up, smallest_canvas
from tpu_detection.data.loading.examples import training_objects
from tpu_detection.data.training_data import TrainingData
from tpu_detection.errors import InputError
from tpu_detection.models.build import model_canvases
from tpu_detection.models.rcnn import presets

logger = logging.getLogger(__name__)

_SMALL_OBJECT = 32
"""Pixels a side: the smallest anchor."""
_STEPS_AN_EPOCH = 16
_SHORT_RUN = 2000
"""Steps. Below this, compiling a second canvas for a TPU is not expected to pay."""


def choose_config(data: TrainingData, device: str, chips: int = 1, own: ModelConfig | None = None) -> Config:
    """own: describes a model that the user passed."""
    count = len(data.train.records)
    if device in ("tpu", "cuda"):
        model = own or presets.large_model(data.task, data.most_objects, _sizes(data, (800,)))
        # More images a chip would leave a small set only a few steps an epoch.
        per_chip = max(each for each in (1, 2, 4) if each == 1 or count >= _STEPS_AN_EPOCH * each * chips)
        batch_size = max(per_chip * chips, 2)
        # The rate grows with the batch up to 4 images, and by its root beyond: 16 get torchvision's 0.02.
        rate = min(0.0025 * batch_size, 0.005 * math.sqrt(batch_size))
        epochs, least_steps, most_steps = 12, 500, 90_000
    else:
        model = own or presets.small_model(data.task, data.most_objects, _sizes(data, (256, 384, 512)))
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
    config = parse_config(settings, "The chosen settings")
    if device == "tpu" and steps < _SHORT_RUN and own is None:
        inputs = config.model.inputs
        resized = [inputs.resized((each.height, each.width)) for each in data.train.records + data.val.records]
        return config.updated(data={"canvases": [smallest_canvas(resized, inputs.default_canvases())]})
    return config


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


def fit_to_data(config: Config, data: TrainingData) -> Config:
    """The config with its classes, canvases and slots filled in."""
    slots = config.data.object_slots
    if slots is None or slots < data.most_objects:
        if slots is not None:
            logger.warning(
                "data.object_slots is %d, but an image has %d objects: raising it.", slots, data.most_objects
            )
        slots = round_up(data.most_objects, 8)
    return config.updated(
        model={"num_classes": count_classes(config, data)},
        data={"canvases": model_canvases(config), "object_slots": slots},
    )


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
