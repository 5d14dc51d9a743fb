"""The options and the model types of RetinaNet and FCOS."""

from dataclasses import replace

from pydantic import model_validator

from tpu_detection.config.families.family import AnchorOptions, Family, ModelType, OneStageOptions, ResizeOptions
from tpu_detection.config.section import Fraction, Positive


class RetinaNetOptions(OneStageOptions, AnchorOptions):
    fg_iou_thresh: Fraction | None = None
    bg_iou_thresh: Fraction | None = None

    @model_validator(mode="after")
    def _check_thresholds(self) -> "RetinaNetOptions":
        self.check_iou_thresholds("", 0.4, 0.5)
        return self


class FcosOptions(OneStageOptions, ResizeOptions):
    center_sampling_radius: Positive | None = None


_RETINANET = ModelType("box", RetinaNetOptions, limits={"detections_per_img": 300, "topk_candidates": 1000})
_FCOS = ModelType("box", FcosOptions, limits={"detections_per_img": 100, "topk_candidates": 1000})

FAMILY = Family(
    models={
        "retinanet": replace(_RETINANET, takes_backbone=True),
        "fcos": replace(_FCOS, takes_backbone=True, channel_multiple=32),
        "retinanet_resnet50_fpn": replace(_RETINANET, backbone="resnet50", weights_without_eps="COCO_V1"),
        "retinanet_resnet50_fpn_v2": replace(_RETINANET, backbone="resnet50", frozen_norm=False),
        "fcos_resnet50_fpn": replace(_FCOS, backbone="resnet50"),
    }
)
