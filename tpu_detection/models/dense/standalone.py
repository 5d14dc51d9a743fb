"""Build torchvision's own RetinaNet and FCOS from the settings that a run or an export stores."""

from functools import partial
from typing import Any

from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from tpu_detection.models.common.standalone import (
    adapt_backbone,
    changed_anchors,
    from_builder,
    load_export,
    resize_layer,
    resnet_fpn,
)

FIRST_STAGE = 2


def top_levels(width: int) -> nn.Module:
    return LastLevelP6P7(width, width)


def build(
    name: str,
    backbone: str | nn.Module | None,
    channels: int | None,
    stages: int | None,
    num_classes: int,
    frozen_norm_eps: float | None,
    options: dict[str, Any],
    in_channels: int = 3,
    **_: Any,
) -> Any:
    """Build the model with random weights. With `frozen_norm_eps` None, the backbone's batch norm trains."""
    options, width, levels = dict(options), channels or 256, range((stages or 4) + 1)
    anchors = options.pop("anchor_sizes", None), options.pop("aspect_ratios", None)
    if isinstance(backbone, str):
        backbone = resnet_fpn(backbone, width, range(FIRST_STAGE, (stages or 4) + 1), top_levels(width))
    if backbone is None:
        model = from_builder(name, num_classes=num_classes, **options)
    elif name == "fcos":
        points = AnchorGenerator(tuple((8 << level,) for level in levels), ((1.0,),) * len(levels))
        model = detection.FCOS(backbone, num_classes, anchor_generator=points, **options)
    else:
        sizes = tuple(tuple(int((32 << level) * 2 ** (third / 3)) for third in range(3)) for level in levels)
        generator = AnchorGenerator(sizes, ((0.5, 1.0, 2.0),) * len(levels))
        model = detection.RetinaNet(backbone, num_classes, anchor_generator=generator, **options)
    if any(anchors):
        model.anchor_generator = changed_anchors(model.anchor_generator, *anchors)
        shapes = model.head.classification_head.num_anchors = model.anchor_generator.num_anchors_per_location()[0]
        resize_layer(model.head.classification_head.cls_logits, shapes * num_classes)
        resize_layer(model.head.regression_head.bbox_reg, shapes * 4)
    adapt_backbone(model.backbone, in_channels, frozen_norm_eps)
    return model


load = partial(load_export, build)


def set_score_threshold(model: detection.RetinaNet | detection.FCOS, threshold: float) -> None:
    model.score_thresh = threshold
