"""Give a DETR the augmentation of its authors, with as many of their image sizes as the run's length pays for."""

import math
from typing import Any

import numpy as np

from tpu_detection.config import ModelConfig
from tpu_detection.config.families.detr import DetrOptions, RfDetrOptions, RtDetrOptions
from tpu_detection.config.nested import set_values
from tpu_detection.data.training_data import TrainingData
from tpu_detection.runtime.device import Device
from tpu_detection.training.planning.canvases import MOST_CANVASES, compile_share
from tpu_detection.training.planning.corrections import steps_per_epoch, total_steps
from tpu_detection.training.planning.settings import Settings, Values

_MOST_COMPILING = 0.1
"""The share by which compiling the other sizes may lengthen a run."""
_COLOUR = 0.25
"""The authors change contrast and saturation by up to 0.5, each in a quarter of the images. This varies as much."""


def detr_augmentation(settings: Settings, data: TrainingData, device: Device) -> Values:
    config = settings.sections("model", "augment")
    model, recipe = config.model, dict[str, Any]()
    if not isinstance(model.options, DetrOptions):
        return {}
    if isinstance(model.options, RtDetrOptions):
        epochs = total_steps(settings, data) / steps_per_epoch(settings, data)
        plain_share = 0.1 if model.name.startswith("d_fine") else 0.025
        recipe |= {"zoom_out": 0.5, "iou_crop": 0.8, "plain_epochs": max(round(plain_share * epochs), 1)}
        recipe |= {"color_jitter": _COLOUR} if model.inputs.channels in (1, 3) else {}
    else:
        recipe["random_crop"] = 0.5
    if config.augment.large_scale_jitter:  # It decides the sizes itself.
        return set_values({"augment": recipe})
    if not isinstance(model.options, RtDetrOptions | RfDetrOptions):
        recipe["scale_jitter"] = (0.6, 1.0)  # Short sides of 480 to 800. DETR masks its padding, so one canvas does.
    elif reach := size_reach(model):
        affordable = _MOST_COMPILING / share if (share := compile_share(settings, data, device)) else math.inf
        if pairs := int(min(affordable, MOST_CANVASES - 1) // 2):
            recipe["size_factors"] = (1 + np.linspace(-reach, reach, 2 * pairs + 1)).round(3).tolist()
    return set_values({"augment": recipe})


def size_reach(model: ModelConfig) -> float:
    """Return the share by which the authors' sizes differ from the model's own, at most."""
    options, inputs = model.options, model.inputs
    if isinstance(options, RfDetrOptions):
        return min(5 * inputs.multiple / inputs.max_size, 0.5)
    if not isinstance(options, RtDetrOptions):
        return 0
    # The smallest models train at one size: RT-DETRv2 on a ResNet-18, and D-FINE-N, which has two feature maps.
    depths = set_values(options.architecture).get("backbone_config.depths")
    return 0 if depths == [2, 2, 2, 2] or len(options.strides()) < 3 else 0.25
