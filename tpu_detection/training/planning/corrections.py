"""Change the settings that would cost accuracy on this data, be they defaults, a config's or those of weights."""

import logging
from collections.abc import Iterator
from typing import Any

from tpu_detection.config import Config
from tpu_detection.config.nested import flattened, nested
from tpu_detection.data.classes.sides import sided_classes
from tpu_detection.data.crowding import most_objects
from tpu_detection.data.reading.problems import show
from tpu_detection.data.training_data import TrainingData
from tpu_detection.errors import InputError
from tpu_detection.models.detector import Detector
from tpu_detection.models.limits import make_room
from tpu_detection.training.planning.request import Stated

logger = logging.getLogger(__name__)

FLIPS = ("augment.horizontal_flip", "augment.vertical_flip")
_WARM_UP = "schedule.warmup_steps"
_TRIAL_STEPS = 10
"""A shorter run is a trial. It has no room for a warm-up, and could diverge at the full rate."""


def corrected(config: Config, data: TrainingData, steps: int, stated: Stated, earlier: Config | None) -> Config:
    """earlier: the settings of the run that this one goes on with, which keeps what it began with."""
    now, before = (dict(flattened(each.model_dump(exclude_none=True))) if each else {} for each in (config, earlier))
    changes = {}
    for key, value, cause in [*_limits(config, data), *_flips(config, data), *_warm_up(config, steps)]:
        if key.startswith("model."):
            value = before.get(key) if earlier else value
        elif key in stated.flags or before.get(key) == now[key]:
            continue
        if value is not None and value != now.get(key):
            changes[key] = value
            if not earlier:
                logger.log(
                    logging.WARNING if key in stated.values else logging.INFO, "%s is set to %s: %s", key, value, cause
                )
    return config.updated(**nested(changes))


def fit_limits(model: Detector, data: TrainingData, has_begun: bool) -> None:
    """For a model that was passed, or whose run has begun. `corrected` has already seen to any other."""
    make_room(model, most := objects_to_reach(data))
    if (limit := min(model.outputs.max_detections, model.most_objects or most)) < most and not has_begun:
        raise InputError(
            f"An image has {most} objects, and the model has {limit} queries or detection slots. Build it with more, "
            "or train on tiles. A saved DETR that is given as `weights` gets more queries."
        )


def objects_to_reach(data: TrainingData) -> int:
    return max(data.object_counts[-1], most_objects(data.val.records, data.tile))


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
    if steps >= _TRIAL_STEPS and (stated := config.schedule.warmup_steps) > steps // 5:
        yield _WARM_UP, steps // 5, f"that is a fifth of the run. To keep it, pass --set {_WARM_UP}={stated}."
