"""Faster, Mask and Keypoint R-CNN."""

from dataclasses import replace

from tpu_detection.config.families.family import Family, ModelType
from tpu_detection.config.families.rcnn import RcnnOptions, cpu_options
from tpu_detection.core.specs import InputSpec


def _twins() -> list[tuple[type, type]]:
    from tpu_detection.models.rcnn.model import TWINS

    return TWINS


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
    twins=_twins,
    standalone=f"{__name__}.standalone",
    optimizer="sgd",
    cpu_options=cpu_options,
)
