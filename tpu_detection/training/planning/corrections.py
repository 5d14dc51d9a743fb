"""Override the settings that would fail or cost accuracy on this data, even explicit ones, and say why."""

import logging
import math
from collections.abc import Iterator
from typing import Any

from tpu_detection.config import Config
from tpu_detection.config.nested import set_values
from tpu_detection.core.canvas import round_up
from tpu_detection.data.classes.sides import sided_classes
from tpu_detection.data.crowding import most_objects
from tpu_detection.data.reading.problems import show
from tpu_detection.data.training_data import TrainingData
from tpu_detection.errors import InputError
from tpu_detection.models.detector import Detector
from tpu_detection.models.limits import make_room
from tpu_detection.training import schedule
from tpu_detection.training.planning.settings import Origin, Settings

logger = logging.getLogger(__name__)

FLIPS = ("augment.horizontal_flip", "augment.vertical_flip")
_WARM_UP = "schedule.warmup_steps"
_TRIAL_STEPS = 10
"""A shorter run is a trial. It has no room for a warm-up, and could diverge at the full learning rate."""


def correct(settings: Settings, data: TrainingData, earlier: Config | None) -> None:
    """Apply the corrections to `settings`. A resumed run, whose config is `earlier`, keeps what it began with."""
    config, steps = settings.sections("model", "data", "augment", "schedule"), total_steps(settings, data)
    _correct_counts(settings, config, data)
    now, before = (set_values(each.model_dump() if each else None) for each in (config, earlier))
    for key, value, cause in [*_limits(config, data), *_flips(config, data), *_warm_up(config, steps)]:
        if key.startswith("model."):  # A limit that is too low is raised even if a flag set it.
            value = before.get(key) if earlier else value
        elif settings.origin(key) is Origin.FLAG or before.get(key) == now[key]:
            continue
        if value is not None and value != now.get(key):
            if not earlier:
                level = logging.WARNING if settings.is_explicit(key) else logging.INFO
                logger.log(level, "%s is set to %s: %s", key, value, cause)
            settings.put(Origin.CORRECTED, {key: value})


def total_steps(settings: Settings, data: TrainingData) -> int:
    return schedule.total_steps(settings.sections("train"), steps_per_epoch(settings, data))


def steps_per_epoch(settings: Settings, data: TrainingData) -> int:
    return math.ceil(len(data.examples) / settings.sections("train").train.batch_size)


def fit_limits(model: Detector, data: TrainingData, has_begun: bool) -> None:
    """Raise the detection limits of a model that was passed, or whose run has begun. `correct` handles the others."""
    make_room(model, most := objects_to_reach(data))
    if (limit := min(model.outputs.max_detections, model.most_objects or most)) < most and not has_begun:
        raise InputError(
            f"An image has {most} objects, and the model has {limit} queries or detection slots. Build it with more, "
            "or train on tiles. A saved DETR that is given as `weights` gets more queries."
        )


def objects_to_reach(data: TrainingData) -> int:
    """Return the most objects that the model must find in one image or tile."""
    return max(data.object_counts[-1], most_objects(data.val.records, data.tile))


def _correct_counts(settings: Settings, config: Config, data: TrainingData) -> None:
    if (slots := config.data.object_slots or 0) < (most := data.object_counts[-1]):
        logger.warning("data.object_slots is %d, but an image has %d objects: raising it.", slots, most)
        settings.put(Origin.CORRECTED, {"data.object_slots": round_up(most, 8)})
    needed, given = len(data.train.classes) + 1, config.model.num_classes or 0
    if given < needed:
        beyond = (
            f" {record.path} has label {each.label} ({data.train.classes[each.label - 1]!r})."
            for record in data.train.records + data.val.records
            for each in record.annotations
            if each.label >= given
        )
        raise InputError(
            f"model.num_classes is {given}, which allows labels up to {given - 1}, but the data has {needed - 1} "
            f"classes.{next(beyond, '')} Set it to {needed}, which counts the background, or remove it."
        )
    if given > needed:
        logger.warning("model.num_classes is %d, but the data needs %d. The model gets %d.", given, needed, needed)
        settings.put(Origin.CORRECTED, {"model.num_classes": needed})


def _limits(config: Config, data: TrainingData) -> Iterator[tuple[str, Any, str]]:
    model, most = config.model, objects_to_reach(data)
    for key, limit in model.options.reaching(model.type.limits, model.inputs, most, data.object_counts[0]).items():
        yield f"model.options.{key}", limit, f"an image has {most} objects."


def _flips(config: Config, data: TrainingData) -> Iterator[tuple[str, Any, str]]:
    chances = config.augment.horizontal_flip, config.augment.vertical_flip
    for key, chance, vertical in zip(FLIPS, chances, (False, True), strict=True):
        if chance and (names := sided_classes(data.train.classes, vertical=vertical)):
            yield key, 0, f"a flip would change the side in {show(names)}. If it does not, pass --set {key}={chance:g}."


def _warm_up(config: Config, steps: int) -> Iterator[tuple[str, Any, str]]:
    if steps >= _TRIAL_STEPS and (steps_given := config.schedule.warmup_steps) > steps // 5:
        yield _WARM_UP, steps // 5, f"that is a fifth of the run. To keep it, pass --set {_WARM_UP}={steps_given}."
