"""The backbones that a config can name: torchvision's classifiers, timm's models and transformers' ViTs."""

from torch import nn

from tpu_detection.config import ModelConfig
from tpu_detection.extras import require_extra


def other_backbone(
    settings: ModelConfig, width: int, first_stage: int, top: nn.Module, load_weights: bool
) -> nn.Module:
    """Build a backbone of timm or transformers, topped by a feature pyramid with `width` channels.

    first_stage: 1 for a pyramid from stride 4, and 2 from stride 8. top: makes the levels above stride 32.
    """
    require_library(settings)
    strides = [2 << stage for stage in range(first_stage, 5)]
    if settings.backbone_library == "timm":
        from tpu_detection.models.backbones.timm_models import timm_backbone

        return timm_backbone(settings, width, strides, top, load_weights)
    from tpu_detection.models.backbones.vit import vit_backbone

    return vit_backbone(settings, width, strides, top, load_weights)


def with_backbone_shape(settings: ModelConfig) -> ModelConfig:
    """Return the settings with the ViT's sizes filled in, so that later loads need no download."""
    if settings.backbone_library != "transformers" or settings.vit:
        return settings
    require_library(settings)
    from tpu_detection.models.backbones.vit import read_shape

    return settings.model_copy(update={"vit": read_shape(settings)})


def require_library(settings: ModelConfig) -> None:
    require_extra(settings.backbone_library, f"The backbone {settings.backbone}", settings.backbone_library)
