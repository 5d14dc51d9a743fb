"""Build one of torchvision's detectors from a config, make it static, and load its initial weights."""

from typing import Any

from tpu_detection.config import ModelConfig
from tpu_detection.config.families.family import LabelSpace
from tpu_detection.models import pretrained
from tpu_detection.models.backbones import classifiers, other_backbone
from tpu_detection.models.convert import adopt
from tpu_detection.models.detector import Detector
from tpu_detection.models.families import standalone_module


def build_with_torchvision(settings: ModelConfig, labels: LabelSpace, load_weights: bool) -> Detector:
    code, arguments = standalone_module(settings.name), architecture_of(settings, labels)
    if settings.backbone_library != "torchvision":
        width = settings.channels or 256
        backbone = other_backbone(settings, width, code.FIRST_STAGE, code.top_levels(width), load_weights)
        return adopt(code.build(**arguments | {"backbone": backbone, "frozen_norm_eps": None}))

    model = adopt(code.build(**arguments))
    if settings.pretrained or settings.trainable_backbone_layers is not None:
        classifiers.freeze_backbone(model.backbone, settings)
    if load_weights and settings.weights:
        pretrained.load_detector(model, settings, labels.class_names)
    elif load_weights and settings.pretrained:
        classifiers.load_backbone(model.backbone, settings)
    return model


def architecture_of(settings: ModelConfig, labels: LabelSpace) -> dict[str, Any]:
    """Return the arguments of the standalone module's `build`, as a `torchvision` export stores them."""
    inputs = settings.inputs
    return {
        "name": settings.name,
        "backbone": settings.backbone,
        "channels": settings.channels,
        "stages": settings.stages,
        "in_channels": inputs.channels,
        "num_classes": labels.num_classes,
        "num_keypoints": labels.num_keypoints,
        "frozen_norm_eps": _frozen_norm_eps(settings),
        "imagenet_backbone": bool(settings.pretrained and not settings.named_weights),
        "options": settings.options.model_dump(exclude_none=True)
        | {"image_mean": inputs.mean, "image_std": inputs.std},
    }


def _frozen_norm_eps(settings: ModelConfig) -> float | None:
    """Return the frozen norms' epsilon, or None. As in torchvision, only pretrained norms are frozen."""
    if not (settings.pretrained and settings.type.frozen_norm):
        return None
    name = settings.named_weights and pretrained.detector_weights(settings).name
    return 0.0 if name and name == settings.type.weights_without_eps else 1e-5
