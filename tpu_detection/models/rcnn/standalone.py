"""Build torchvision's own R-CNNs from the settings that a run or an export stores."""

from functools import partial
from typing import Any

from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from tpu_detection.models.common.standalone import (
    adapt_backbone,
    changed_anchors,
    from_builder,
    load_export,
    resize_layer,
    resnet_fpn,
)

FIRST_STAGE = 1
_KEYPOINT_MODELS = ("keypointrcnn", "keypointrcnn_resnet50_fpn")


def top_levels(width: int) -> nn.Module:
    return LastLevelMaxPool()


def build(
    name: str,
    backbone: str | nn.Module | None,
    channels: int | None,
    stages: int | None,
    num_classes: int,
    num_keypoints: int,
    frozen_norm_eps: float | None,
    options: dict[str, Any],
    in_channels: int = 3,
    **_: Any,
) -> Any:
    """Build the model with random weights. With `frozen_norm_eps` None, the backbone's batch norm trains."""
    options, width = dict(options), channels or 256
    anchors = options.pop("anchor_sizes", None), options.pop("aspect_ratios", None)
    if isinstance(backbone, str):
        backbone = resnet_fpn(backbone, width, range(FIRST_STAGE, (stages or 4) + 1), top_levels(width))
    if backbone is None:
        keypoints = {"num_keypoints": num_keypoints} if name in _KEYPOINT_MODELS else {}
        model = from_builder(name, num_classes=num_classes, **keypoints, **options)
    else:
        model = _fpn_detector(name, backbone, (stages or 4) + 1, num_classes, num_keypoints, options)
    if any(anchors):
        model.rpn.anchor_generator = changed_anchors(model.rpn.anchor_generator, *anchors)
        shapes = model.rpn.anchor_generator.num_anchors_per_location()[0]
        resize_layer(model.rpn.head.cls_logits, shapes)
        resize_layer(model.rpn.head.bbox_pred, 4 * shapes)
    adapt_backbone(model.backbone, in_channels, frozen_norm_eps)
    return model


load = partial(load_export, build)


def set_score_threshold(model: detection.FasterRCNN, threshold: float) -> None:
    model.roi_heads.score_thresh = threshold


def _fpn_detector(
    name: str, backbone: BackboneWithFPN, maps: int, num_classes: int, num_keypoints: int, given: dict[str, Any]
) -> Any:
    """Build torchvision's detector, with every width in proportion to the FPN's."""
    width, options = backbone.out_channels, dict(given)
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
