"""Choose the optimiser, its learning rates, and what an R-CNN's new heads learn from."""

import math
from typing import Any

from tpu_detection.config.families import rcnn
from tpu_detection.config.families.registry import MODELS, family_of
from tpu_detection.config.model import RESNETS
from tpu_detection.config.nested import set_values
from tpu_detection.config.sections import recipe_for
from tpu_detection.data.training_data import TrainingData
from tpu_detection.runtime.device import Device
from tpu_detection.training.planning.corrections import total_steps
from tpu_detection.training.planning.settings import Settings, Values

_MOST_ADAMW_RATE = 0.003
"""A user who gives a higher learning rate, and no optimiser, means SGD."""
_HEAD_RATE, _HEAD_WIDTH, _HEAD_STEPS = 7e-4, 256, 400
"""AdamW's learning rate for new heads of this width, in a run of up to this many steps of two images."""
_BOX_WEIGHTS = (25, 25, 12.5, 12.5)
"""These are 2.5 times torchvision's, and so is the box head's regression loss."""


def choose_optimizer(settings: Settings, *_: object) -> Values:
    """Follow the model's own recipe. A model with a backbone of the user's choice trains with AdamW."""
    name, backbone = settings.get("model.name"), settings.get("model.backbone")
    given_rate = settings.sections("optimizer").optimizer.lr if "optimizer.lr" in settings else 0
    suits_sgd = backbone is None or (backbone in RESNETS and given_rate > _MOST_ADAMW_RATE)
    usual = {"name": family_of(name).optimizer if suits_sgd else "adamw", "clip_norm": 10}
    recipe = recipe_for(settings.recipe or MODELS[name].optimizer, settings.get("optimizer.name"))
    return {k: v for k, v in set_values({"optimizer": {**usual, **recipe}}).items() if k not in settings.previous}


def train_new_heads(settings: Settings, data: TrainingData, device: Device) -> Values:
    """Let the heads learn faster than the pretrained backbone, and from a stronger box loss."""
    if not _has_new_rcnn_heads(settings):
        return {}
    model, values = settings.sections("model").model, dict[str, Any]()
    values["model.options.bbox_reg_weights"] = _BOX_WEIGHTS
    if model.pretrained and (scale := _fine_tuning_rate(settings) / _head_rate(settings, data)) < 1:
        values["optimizer.backbone_lr_scale"] = float(f"{scale:.2g}")
    if model.pretrained and model.stages:  # As in the whole ResNet, the stem and the first stage stay frozen.
        values["model.trainable_backbone_layers"] = model.stages - 1
    return values


def choose_learning_rate(settings: Settings, data: TrainingData, device: Device) -> Values:
    config = settings.sections("train", "optimizer")
    if config.optimizer.name == "sgd":
        # It grows with the batch up to 4 images, and with its root beyond: 16 images get torchvision's 0.02.
        batch = config.train.batch_size
        rate = min(0.0025 * batch, 0.005 * math.sqrt(batch)) * (2 if _is_resnet18(settings) else 1)
    elif config.optimizer.backbone_lr_scale < 1 and _has_new_rcnn_heads(settings):
        rate = _head_rate(settings, data)
    else:
        rate = _fine_tuning_rate(settings)
    return {"optimizer.lr": float(f"{rate:.3g}")}


def _has_new_rcnn_heads(settings: Settings) -> bool:
    config = settings.sections("model", "optimizer")
    return family_of(config.model.name) is rcnn.FAMILY and config.model.has_new_heads and config.optimizer.name != "sgd"


def _is_resnet18(settings: Settings) -> bool:
    return bool(settings.get("model.backbone") == "resnet18")


def _fine_tuning_rate(settings: Settings) -> float:
    """Return AdamW's learning rate for weights that were trained before."""
    batch = settings.sections("train").train.batch_size
    return 4e-4 * math.sqrt(batch / 2) if _is_resnet18(settings) else 1e-4 * math.sqrt(batch / 4)


def _head_rate(settings: Settings, data: TrainingData) -> float:
    """Return a rate that falls with the root of the width, as initial weights do, and with the root of the steps."""
    config, steps = settings.sections("model", "train"), max(total_steps(settings, data), _HEAD_STEPS)
    factor = config.train.batch_size / 2 * _HEAD_WIDTH / (config.model.channels or _HEAD_WIDTH) * _HEAD_STEPS / steps
    return max(min(_HEAD_RATE * math.sqrt(factor), _MOST_ADAMW_RATE), _fine_tuning_rate(settings))
