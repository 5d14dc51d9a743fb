"""Load and freeze a torchvision classifier's layers inside a detector's backbone, which may rename and regroup them."""

import re

import torch
import torchvision
from torch import nn

from tpu_detection.config import ModelConfig
from tpu_detection.models import pretrained
from tpu_detection.models.backbones.freezing import freeze_stages
from tpu_detection.models.transfer import COUNTER

_HEADS = ("fc.", "classifier.")
_RESNET_STAGES = ("conv1.", "layer1.", "layer2.", "layer3.", "layer4.")
_STAGES = {
    "mobilenet_v3_large": tuple(f"features.{block}." for block in (0, 2, 4, 7, 13, 16)),
    "vgg16": tuple(f"features.{layer}." for layer in (0, 5, 10, 17, 24)),
}
"""Each stage's first layer, as `trainable_backbone_layers` counts them."""


def load_backbone(backbone: nn.Module, settings: ModelConfig) -> None:
    source, own_keys = str(settings.weights_backbone), _own_keys(backbone, settings)
    state = pretrained.classifier_state(source, settings.backbone_name)
    used = {key: value for key, value in state.items() if not (key.startswith(_unused(settings)) or COUNTER in key)}
    others = {key: value for key, value in backbone.state_dict().items() if key not in own_keys.values()}
    renamed = {own_keys.get(key) or own_keys.get(f"features.{key}", key): value for key, value in used.items()}
    pretrained.load_state(backbone, others | renamed, source, settings.backbone_name)


def freeze_backbone(backbone: nn.Module, settings: ModelConfig) -> None:
    stages = _STAGES.get(settings.backbone_name, _RESNET_STAGES[: (settings.stages or 4) + 1])
    count, tensors = settings.trainable_backbone_layers, backbone.state_dict(keep_vars=True)
    weights = ((key, tensors[own_key]) for key, own_key in _own_keys(backbone, settings).items())
    trainable = settings.type.trainable_stages if count is None else count
    freeze_stages(weights, [f"^{re.escape(prefix)}" for prefix in stages], trainable)


def _own_keys(backbone: nn.Module, settings: ModelConfig) -> dict[str, str]:
    """Map each of the classifier's keys to the backbone's. Its layers come first there, in the same order."""
    with torch.device("meta"):
        classifier = torchvision.models.get_model(settings.backbone_name)
    keys = [key for key in classifier.state_dict() if not (key.startswith(_unused(settings)) or COUNTER in key)]
    layers = [key for key in backbone.state_dict() if "." in key and COUNTER not in key]
    return dict(zip(keys, layers, strict=False))


def _unused(settings: ModelConfig) -> tuple[str, ...]:
    return (*_HEADS, *_RESNET_STAGES[(settings.stages or 4) + 1 :])
