"""Build a detector from torchvision's own classes. This file needs only torch and torchvision.

A `torchvision` export joins it with its family's module as model.py, whose `load(folder)` returns the export's model.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign


def load_export(
    build: Callable[..., Any], folder: str | os.PathLike[str] = Path(__file__).parent, *, pad_as_trained: bool = True
) -> Any:
    """Return the model of a `torchvision` export, in evaluation mode. `load` is this function with `build` filled in.

    pad_as_trained: pad images to the canvases of training. torchvision pads less, which moves the results a little.
    """
    manifest = json.loads(Path(folder, "export.json").read_bytes())
    model = build(**manifest["architecture"]).eval()
    model.load_state_dict(torch.load(Path(folder, "weights.pth"), weights_only=True))
    canvases = manifest["canvases"] if pad_as_trained and model.transform.fixed_size is None else []
    if (tile := manifest["data"].get("tile")) or canvases:
        model.transform = CanvasTransform(model.transform, canvases, tile)
    if canvases:
        _settle_scales(model, *model.transform.canvases[0])
    return model


def _settle_scales(detector: Any, height: int, width: int) -> None:
    """Show each RoI pooler a full canvas. It infers its scales from its first image, and a small one misleads it."""
    if poolers := [each for each in detector.modules() if isinstance(each, MultiScaleRoIAlign)]:
        with torch.no_grad():
            maps = detector.backbone(torch.zeros(1, len(detector.transform.image_mean), height, width))
            for pooler in poolers:
                pooler(maps, [torch.zeros(0, 4)], [(height, width)])


class CanvasTransform(GeneralizedRCNNTransform):
    """Pads a batch to the smallest canvas that holds it, if one does.

    tile: the side of the tiles that the model was trained on. In evaluation mode a larger image is refused.
    """

    tile: int | None = None

    def __init__(self, stock: GeneralizedRCNNTransform, canvases: list[list[int]], tile: int | None = None) -> None:
        settings = stock.min_size, stock.max_size, stock.image_mean, stock.image_std
        super().__init__(*settings, stock.size_divisible, stock.fixed_size)
        self.canvases, self.tile = sorted(canvases, key=lambda canvas: canvas[0] * canvas[1]), tile
        self.train(stock.training)

    def resize(self, image: Tensor, target: Any = None) -> tuple[Tensor, Any]:
        height, width = image.shape[-2:]
        if self.tile and not self.training and max(height, width) > self.tile:
            raise ValueError(
                f"An image is {width}x{height}, but the model was trained on tiles of {self.tile} pixels, and would "
                "see its objects too small. Pass it tiles of that size, or use `tpu-detection predict`, which cuts and "
                "joins them. To take the image whole, set model.transform.tile = None."
            )
        return super().resize(image, target)

    def batch_images(self, images: list[Tensor], size_divisible: int = 32) -> Tensor:
        batch = super().batch_images(images, size_divisible)
        for height, width in self.canvases:
            if height >= batch.shape[2] and width >= batch.shape[3]:
                return nn.functional.pad(batch, (0, width - batch.shape[3], 0, height - batch.shape[2]))
        return batch


def from_builder(name: str, **arguments: Any) -> Any:
    return torchvision.models.get_model_builder(name)(weights=None, weights_backbone=None, **arguments)


def resnet_fpn(name: str, width: int, stages: range, top: nn.Module) -> BackboneWithFPN:
    """Build a ResNet with an FPN over its `stages`, which count from 1 to 4. `top` makes the levels above them."""
    resnet = torchvision.models.get_model(name)
    levels = {f"layer{stage}": str(level) for level, stage in enumerate(stages)}
    return BackboneWithFPN(resnet, levels, [resnet.fc.in_features // 16 * 2**stage for stage in stages], width, top)


def changed_anchors(default: AnchorGenerator, sizes: Any, aspect_ratios: Any) -> AnchorGenerator:
    sizes = tuple(map(tuple, sizes or default.sizes))
    return AnchorGenerator(sizes, (tuple(aspect_ratios or default.aspect_ratios[0]),) * len(sizes))


def resize_layer(layer: nn.Conv2d, outputs: int) -> None:
    """Give a head's last convolution another number of outputs, initialised as before."""
    assert layer.bias is not None
    layer.out_channels = outputs
    layer.weight = nn.Parameter(torch.randn(outputs, *layer.weight.shape[1:]) * 0.01)
    layer.bias = nn.Parameter(layer.bias.detach()[:1].repeat(outputs))


def adapt_backbone(backbone: Any, channels: int, frozen_norm_eps: float | None) -> None:
    set_input_channels(backbone, channels)
    if frozen_norm_eps is not None:
        _freeze_norms(backbone.body, frozen_norm_eps)


def set_input_channels(backbone: nn.Module, channels: int) -> None:
    first = next(each for each in backbone.modules() if isinstance(each, nn.Conv2d))
    if first.in_channels != channels:
        first.in_channels, first.weight = channels, nn.Parameter(for_channels(first.weight.detach(), channels))


def for_channels(weight: Tensor, channels: int) -> Tensor:
    """Adapt a first convolution's weight to other channels, so that a grey image gives about the same output."""
    if channels == 1:
        return weight.sum(1, keepdim=True)
    return weight[:, torch.arange(channels) % weight.shape[1]] * (weight.shape[1] / channels)


def _freeze_norms(module: nn.Module, eps: float) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.BatchNorm2d):
            setattr(module, name, FrozenBatchNorm2d(child.num_features, eps))
        else:
            _freeze_norms(child, eps)
