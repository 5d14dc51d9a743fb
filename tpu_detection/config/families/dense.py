"""The options and the model types of RetinaNet and FCOS."""

from dataclasses import replace

from pydantic import model_validator

from tpu_detection.config.families.family import AnchorOptions, Family, ModelType, ResizeOptions
from tpu_detection.config.section import Fraction, Positive, Slots


class _DenseOptions(ResizeOptions):
    score_thresh: Fraction | None = None
    nms_thresh: Fraction | None = None
    detections_per_img: Slots | None = None
    topk_candidates: Slots | None = None


class RetinaNetOptions(_DenseOptions, AnchorOptions):
    fg_iou_thresh: Fraction | None = None
    bg_iou_thresh: Fraction | None = None

    @model_validator(mode="after")
    def _check_thresholds(self) -> "RetinaNetOptions":
        low = 0.4 if self.bg_iou_thresh is None else self.bg_iou_thresh
        high = 0.5 if self.fg_iou_thresh is None else self.fg_iou_thresh
        if low > high:
            raise ValueError(f"bg_iou_thresh ({low}) is above fg_iou_thresh ({high})")
        return self


class FcosOptions(_DenseOptions):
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
    },
)
