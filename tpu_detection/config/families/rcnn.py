"""The options and the model types of Faster, Mask and Keypoint R-CNN."""

from dataclasses import replace

from pydantic import model_validator

from tpu_detection.config.families.family import AnchorOptions, Family, ModelType
from tpu_detection.config.families.limits import detections_for
from tpu_detection.config.section import Fraction, Positive, Slots
from tpu_detection.core.specs import InputSpec


class RcnnOptions(AnchorOptions):
    rpn_pre_nms_top_n_train: Slots | None = None
    rpn_pre_nms_top_n_test: Slots | None = None
    rpn_post_nms_top_n_train: Slots | None = None
    rpn_post_nms_top_n_test: Slots | None = None
    rpn_nms_thresh: Fraction | None = None
    rpn_fg_iou_thresh: Fraction | None = None
    rpn_bg_iou_thresh: Fraction | None = None
    rpn_batch_size_per_image: Slots | None = None
    rpn_positive_fraction: Fraction | None = None
    rpn_score_thresh: Fraction | None = None
    box_score_thresh: Fraction | None = None
    box_nms_thresh: Fraction | None = None
    box_detections_per_img: Slots | None = None
    box_fg_iou_thresh: Fraction | None = None
    box_bg_iou_thresh: Fraction | None = None
    box_batch_size_per_image: Slots | None = None
    box_positive_fraction: Fraction | None = None
    bbox_reg_weights: tuple[Positive, Positive, Positive, Positive] | None = None

    @model_validator(mode="after")
    def _check_thresholds(self) -> "RcnnOptions":
        self.check_iou_thresholds("rpn_", 0.3, 0.7)
        self.check_iou_thresholds("box_", 0.5, 0.5)
        return self

    def most_positives(self) -> int:
        """Return the most positive RoIs that are sampled for an image. The numbers are torchvision's defaults."""
        fraction = 0.25 if self.box_positive_fraction is None else self.box_positive_fraction
        return int((self.box_batch_size_per_image or 512) * fraction)


def cpu_options(objects: int) -> dict[str, float]:
    """Return options with just enough proposals and detections for that many objects."""
    detections = detections_for(objects)
    proposals = max(100, 3 * detections)
    return {
        "rpn_pre_nms_top_n_train": proposals + 400,
        "rpn_post_nms_top_n_train": proposals + 200,
        "rpn_pre_nms_top_n_test": proposals + 200,
        "rpn_post_nms_top_n_test": proposals,
        "box_batch_size_per_image": 128,
        "box_positive_fraction": 0.5,
        "box_detections_per_img": detections,
    }


_LIMITS = {
    "rpn_pre_nms_top_n_train": 2000,
    "rpn_post_nms_top_n_train": 2000,
    "rpn_pre_nms_top_n_test": 1000,
    "rpn_post_nms_top_n_test": 1000,
    "box_detections_per_img": 100,
}
_FEW_PROPOSALS = _LIMITS | {"rpn_pre_nms_top_n_test": 150, "rpn_post_nms_top_n_test": 150}
_BOX = ModelType("box", RcnnOptions, limits=_LIMITS)
_OPEN = replace(_BOX, takes_backbone=True)
_V1 = replace(_BOX, backbone="resnet50", weights_without_eps="COCO_V1")
_V2 = replace(_BOX, backbone="resnet50", frozen_norm=False)
_MOBILE = replace(_BOX, backbone="mobilenet_v3_large", levels=3, backbone_stages=6)
_KEYPOINT_INPUTS = InputSpec(min_size=(640, 672, 704, 736, 768, 800))

FAMILY = Family(
    models={
        "fasterrcnn": _OPEN,
        "maskrcnn": replace(_OPEN, task="mask"),
        "keypointrcnn": replace(_OPEN, task="keypoint", inputs=_KEYPOINT_INPUTS),
        "fasterrcnn_resnet50_fpn": _V1,
        "fasterrcnn_resnet50_fpn_v2": _V2,
        "fasterrcnn_mobilenet_v3_large_fpn": _MOBILE,
        "fasterrcnn_mobilenet_v3_large_320_fpn": replace(_MOBILE, inputs=InputSpec(320, 640), limits=_FEW_PROPOSALS),
        "maskrcnn_resnet50_fpn": replace(_V1, task="mask"),
        "maskrcnn_resnet50_fpn_v2": replace(_V2, task="mask"),
        "keypointrcnn_resnet50_fpn": replace(_V1, task="keypoint", inputs=_KEYPOINT_INPUTS),
    },
    exports=("torchvision", "pt2", "onnx", "stablehlo", "litert"),
    optimizer="sgd",
    cpu_options=cpu_options,
)
