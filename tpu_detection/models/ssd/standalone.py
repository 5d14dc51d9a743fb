"""Build torchvision's own SSD and SSDlite from the settings that a run or an export stores."""

from functools import partial
from typing import Any

import torchvision
from torch import nn
from torchvision.models.detection import ssd, ssdlite

from tpu_detection.models.common.standalone import from_builder, load_export, set_input_channels

_LITE_LAST_STRIDED_BLOCK = 13
_LITE_CHANNELS = [672, 960, 512, 256, 256, 128]


def build(
    name: str,
    num_classes: int,
    options: dict[str, Any],
    in_channels: int = 3,
    imagenet_backbone: bool = False,
    **_: Any,
) -> Any:
    """Build the model with random weights. With `imagenet_backbone`, the backbone fits a classifier's weights."""
    model = from_builder(name, num_classes=num_classes, **options)
    if imagenet_backbone and isinstance(model.head, ssdlite.SSDLiteHead):
        # Without such weights the builder halves the last blocks' width.
        norm = partial(nn.BatchNorm2d, eps=0.001, momentum=0.03)
        layers = torchvision.models.mobilenet_v3_large(norm_layer=norm).features
        model.backbone = ssdlite.SSDLiteFeatureExtractorMobileNet(layers, _LITE_LAST_STRIDED_BLOCK, norm)
        shapes = model.anchor_generator.num_anchors_per_location()
        model.head = ssdlite.SSDLiteHead(_LITE_CHANNELS, shapes, num_classes, norm)
    set_input_channels(model.backbone, in_channels)
    return model


load = partial(load_export, build)


def set_score_threshold(model: ssd.SSD, threshold: float) -> None:
    model.score_thresh = threshold
