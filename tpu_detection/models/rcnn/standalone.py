"""Build a detector from torchvision's own classes. This file needs only torch and torchvision.

A `torchvision` export holds a copy of it: `load(folder)` returns that export's model.
"""

import json
import os
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import FrozenBatchNorm2d


def build(
    name: str,
    backbone: str | None,
    channels: int | None,
    stages: int | None,
    num_classes: int,
    num_keypoints: int,
    frozen_norm_eps: float | None,
    options: dict[str, Any],
) -> Any:
    """With random weights. frozen_norm_eps: None leaves the backbone's batch norm trainable."""
    if backbone:
        model = _fpn_detector(
            name, _resnet_fpn(backbone, channels or 256, stages or 4), num_classes, num_keypoints, options
        )
    else:
        keypoints = {"num_keypoints": num_keypoints} if name.startswith("keypoint") else {}
        builder = torchvision.models.get_model_builder(name)
        model = builder(weights=None, weights_backbone=None, num_classes=num_classes, **keypoints, **options)
    if frozen_norm_eps is not None:
        _freeze_norms(model.backbone.body, frozen_norm_eps)
    return model


def load(folder: str | os.PathLike[str] = Path(__file__).parent, *, pad_as_trained: bool = True) -> Any:
    """The model of a `torchvision` export, in evaluation mode.

    pad_as_trained: pad images to the canvases of training. torchvision pads less, which moves the results a little.
    """
    manifest = json.loads(Path(folder, "export.json").read_bytes())
    model = build(**manifest["architecture"]).eval()
    model.load_state_dict(torch.load(Path(folder, "weights.pth"), weights_only=True))
    if pad_as_trained:
        model.transform = CanvasTransform(model.transform, manifest["canvases"])
        _settle_scales(model, *manifest["canvases"][0])
    return model


class CanvasTransform(GeneralizedRCNNTransform):
    """Pads a batch to the smallest canvas that holds it, if one does."""

    def __init__(self, stock: GeneralizedRCNNTransform, canvases: list[list[int]]) -> None:
        super().__init__(stock.min_size, stock.max_size, stock.image_mean, stock.image_std)
        self.canvases = sorted(canvases, key=lambda canvas: canvas[0] * canvas[1])
        self.train(stock.training)

    def batch_images(self, images: list[Tensor], size_divisible: int = 32) -> Tensor:
        batch = super().batch_images(images, size_divisible)
        for height, width in self.canvases:
            if height >= batch.shape[2] and width >= batch.shape[3]:
                return nn.functional.pad(batch, (0, width - batch.shape[3], 0, height - batch.shape[2]))
        return batch


def _settle_scales(model: Any, height: int, width: int) -> None:
    """A pooler guesses its scales from its first image, and would guess wrong from one far smaller than the canvas."""
    with torch.no_grad():
        maps = model.backbone(torch.zeros(1, 3, height, width))
        for pooler in model.roi_heads.modules():
            if isinstance(pooler, torchvision.ops.MultiScaleRoIAlign):
                pooler(maps, [torch.zeros(0, 4)], [(height, width)])


def _resnet_fpn(name: str, width: int, stages: int) -> BackboneWithFPN:
    resnet = torchvision.models.get_model(name)
    levels = {f"layer{level + 1}": str(level) for level in range(stages)}
    return BackboneWithFPN(resnet, levels, [resnet.fc.in_features // 8 * 2**level for level in range(stages)], width)


def _fpn_detector(
    name: str, backbone: BackboneWithFPN, num_classes: int, num_keypoints: int, given: dict[str, Any]
) -> Any:
    """torchvision's detector, with every width in proportion to the FPN's."""
    width, maps, options = backbone.out_channels, len(backbone.fpn.inner_blocks) + 1, dict(given)
    sizes = tuple((32 * 2**level,) for level in range(maps))
    options["rpn_anchor_generator"] = AnchorGenerator(sizes, ((0.5, 1.0, 2.0),) * maps)
    options["box_head"] = TwoMLPHead(width * 7 * 7, 4 * width)
    options["box_predictor"] = FastRCNNPredictor(4 * width, num_classes)
    if name == "maskrcnn":
        options["mask_head"] = MaskRCNNHeads(width, [width] * 4, dilation=1)
        options["mask_predictor"] = MaskRCNNPredictor(width, width, num_classes)
        return detection.MaskRCNN(backbone, **options)
    if name == "keypointrcnn":
        options["keypoint_head"] = KeypointRCNNHeads(width, [2 * width] * 8)
        options["keypoint_predictor"] = KeypointRCNNPredictor(2 * width, num_keypoints)
        return detection.KeypointRCNN(backbone, **options)
    return detection.FasterRCNN(backbone, **options)


def _freeze_norms(module: nn.Module, eps: float) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.BatchNorm2d):
            setattr(module, name, FrozenBatchNorm2d(child.num_features, eps))
        else:
            _freeze_norms(child, eps)
