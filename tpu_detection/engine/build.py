"""Build the model that a config describes."""

from typing import Any

import torchvision
from torch import nn
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import FrozenBatchNorm2d

import tpu_detection
from tpu_detection.canvas import Size, default_canvases
from tpu_detection.config import RESNET_DETECTORS, Config, ModelConfig
from tpu_detection.engine import weights

COCO_KEYPOINTS = 17


def build_model(
    config: Config, num_classes: int, *, num_keypoints: int | None = None, load_weights: bool = True
) -> Any:
    """num_classes counts the background. Without `load_weights` the architecture is the same."""
    settings = config.model
    options = settings.options.model_dump(exclude_none=True)
    num_keypoints = num_keypoints or COCO_KEYPOINTS
    if settings.name in RESNET_DETECTORS:
        model = _resnet_detector(settings, num_classes, num_keypoints, options)
    else:
        if settings.task == "keypoint":
            options["num_keypoints"] = num_keypoints
        builder = getattr(tpu_detection, settings.name)
        model = builder(weights=None, weights_backbone=None, num_classes=num_classes, **options)

    if settings.weights or settings.weights_backbone:
        _freeze_as_pretrained(model.backbone.body, settings)
    if load_weights:
        weights.load_pretrained(model, settings)
    return model


def model_canvases(config: Config, model: Any) -> list[Size]:
    """The canvases on which the model infers, and on which it trains unless large-scale jitter is on."""
    return list(config.data.canvases or default_canvases(model.transform.min_size, model.transform.max_size))


def _resnet_detector(settings: ModelConfig, num_classes: int, num_keypoints: int, options: dict[str, Any]) -> Any:
    """torchvision's FPN detector, with every width in proportion to `channels`."""
    width = settings.channels or 256
    resnet = torchvision.models.get_model(str(settings.backbone))
    top = resnet.fc.in_features
    levels = {f"layer{level + 1}": str(level) for level in range(4)}
    backbone = BackboneWithFPN(resnet, levels, [top // 8, top // 4, top // 2, top], width)
    options["box_head"] = TwoMLPHead(width * 7 * 7, 4 * width)
    options["box_predictor"] = FastRCNNPredictor(4 * width, num_classes)
    if settings.task == "mask":
        options["mask_head"] = MaskRCNNHeads(width, [width] * 4, dilation=1)
        options["mask_predictor"] = MaskRCNNPredictor(width, width, num_classes)
        return tpu_detection.MaskRCNN(backbone, **options)
    if settings.task == "keypoint":
        options["keypoint_head"] = KeypointRCNNHeads(width, [2 * width] * 8)
        options["keypoint_predictor"] = KeypointRCNNPredictor(2 * width, num_keypoints)
        return tpu_detection.KeypointRCNN(backbone, **options)
    return tpu_detection.FasterRCNN(backbone, **options)


def _freeze_as_pretrained(body: nn.Module, settings: ModelConfig) -> None:
    """Freeze what torchvision's builders freeze, which they do only when they also download weights."""
    is_mobilenet = "mobilenet" in settings.name
    if not settings.name.endswith("_v2"):
        # The first COCO weights came from Detectron, which had folded the epsilon into the variance.
        is_detectron = settings.weights and not is_mobilenet and weights.detector_weights(settings).name == "COCO_V1"
        _freeze_norms(body, eps=0.0 if is_detectron else 1e-5)

    layers = list(body.children())
    if is_mobilenet:
        strided = [index for index, layer in enumerate(layers) if getattr(layer, "_is_cn", False)]
        stage_starts = [0, *strided, len(layers) - 1]
    else:
        stage_starts = [0, *range(len(layers) - 4, len(layers))]
    trainable = 3 if settings.trainable_backbone_layers is None else settings.trainable_backbone_layers
    for layer in layers[: stage_starts[-trainable] if trainable else None]:
        layer.requires_grad_(False)


def _freeze_norms(module: nn.Module, eps: float) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.BatchNorm2d):
            setattr(module, name, FrozenBatchNorm2d(child.num_features, eps))
        else:
            _freeze_norms(child, eps)
