"""Build the model that a config describes."""

from typing import Any

from torch import nn

from tpu_detection.config import Config, ModelConfig
from tpu_detection.core.canvas import Size, default_canvases
from tpu_detection.models import pretrained
from tpu_detection.models.convert import adopt
from tpu_detection.models.rcnn import standalone

COCO_KEYPOINTS = 17


def build_model(
    config: Config, num_classes: int, *, num_keypoints: int | None = None, load_weights: bool = True
) -> Any:
    """num_classes counts the background. Without `load_weights` the architecture is the same."""
    settings = config.model
    model = adopt(standalone.build(**architecture_of(settings, num_classes, num_keypoints)))
    if settings.weights or settings.weights_backbone:
        _freeze_layers(model.backbone.body, settings)
    if load_weights:
        pretrained.load_pretrained(model, settings)
    return model


def architecture_of(settings: ModelConfig, num_classes: int, num_keypoints: int | None) -> dict[str, Any]:
    """The arguments of `architecture.build`."""
    return {
        "name": settings.name,
        "backbone": settings.backbone,
        "channels": settings.channels,
        "stages": settings.stages,
        "num_classes": num_classes,
        "num_keypoints": num_keypoints or COCO_KEYPOINTS,
        "frozen_norm_eps": _frozen_norm_eps(settings),
        "options": settings.options.model_dump(exclude_none=True),
    }


def model_canvases(config: Config, model: Any) -> list[Size]:
    """The canvases on which the model infers, and on which it trains unless large-scale jitter is on."""
    return list(config.data.canvases or default_canvases(model.transform.min_size, model.transform.max_size))


def canvases_in_use(config: Config, model: Any) -> list[Size]:
    """Of the default canvases the third is for mixed batches, which the trainer and the predictor never make."""
    canvases = model_canvases(config, model)
    return (
        canvases[:2] if canvases == default_canvases(model.transform.min_size, model.transform.max_size) else canvases
    )


def _frozen_norm_eps(settings: ModelConfig) -> float | None:
    """torchvision's builders freeze the norms only when they also download weights."""
    if not (settings.weights or settings.weights_backbone) or settings.name.endswith("_v2"):
        return None
    # The first COCO weights came from Detectron, which had folded the epsilon into the variance.
    is_resnet_detector = settings.weights and "mobilenet" not in settings.name
    return 0.0 if is_resnet_detector and pretrained.detector_weights(settings).name == "COCO_V1" else 1e-5


def _freeze_layers(body: nn.Module, settings: ModelConfig) -> None:
    layers = list(body.children())
    if "mobilenet" in settings.name:
        strided = [index for index, layer in enumerate(layers) if getattr(layer, "_is_cn", False)]
        stage_starts = [0, *strided, len(layers) - 1]
    else:
        stage_starts = [0, *range(len(layers) - (settings.stages or 4), len(layers))]
    trainable = 3 if settings.trainable_backbone_layers is None else settings.trainable_backbone_layers
    for layer in layers[: stage_starts[-trainable:][0] if trainable else None]:
        layer.requires_grad_(False)
