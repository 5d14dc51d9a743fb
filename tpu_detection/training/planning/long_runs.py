"""Choose the augmentation and the EMA of torchvision's detectors, which pay only once a run could overfit."""

import math
from typing import Any

from tpu_detection.config.families.detr import DetrOptions
from tpu_detection.config.nested import set_values
from tpu_detection.data.training_data import TrainingData
from tpu_detection.runtime.device import Device
from tpu_detection.training.planning.corrections import steps_per_epoch, total_steps
from tpu_detection.training.planning.own_model import is_custom
from tpu_detection.training.planning.settings import Settings, Values

_LEAST_EPOCHS, _LEAST_STEPS = 20, 1000
"""A shorter run has not yet learnt its images as they are, so harder ones only slow it."""
_MOST_SCALE = 2
_PLAIN_SHARE = 0.125
_EMA_SHARE = 0.1
"""The EMA averages over about this share of the run."""


def regularise(settings: Settings, data: TrainingData, device: Device) -> Values:
    config, steps = settings.sections("model", "augment"), total_steps(settings, data)
    epochs = steps / steps_per_epoch(settings, data)
    if isinstance(config.model.options, DetrOptions) or epochs < _LEAST_EPOCHS or steps < _LEAST_STEPS:
        return {}
    values: dict[str, Any] = {"optimizer": {"ema": min(round(1 - 1 / (_EMA_SHARE * steps), 4), 0.9999)}}
    # A Dataset and the user's transforms may augment already, and a model of the user's own may not suit it.
    if data.datasets or data.transforms or is_custom(config.model.name) or config.augment.large_scale_jitter:
        return set_values(values)
    # Objects get the scales that they have in the data. A microscope's hardly vary, and may tell the classes apart.
    scale = round(min(data.object_sizes.spread, _MOST_SCALE), 2)
    values["augment"] = {
        "scale_jitter": (round(1 / scale, 2), scale) if scale > 1 else None,
        "mosaic": 0.5,
        "color_jitter": 0.2 if config.model.inputs.channels in (1, 3) else None,
        "plain_epochs": math.ceil(_PLAIN_SHARE * epochs),
    }
    return set_values(values)
