"""The options and the model types of SSD and SSDlite."""

from typing import Annotated

from pydantic import Field

from tpu_detection.config.families.family import Family, ModelType, OneStageOptions
from tpu_detection.config.section import Fraction
from tpu_detection.core.specs import InputSpec


class SsdOptions(OneStageOptions):
    iou_thresh: Fraction | None = None
    positive_fraction: Annotated[Fraction, Field(gt=0)] | None = None


_VGG_INPUTS = InputSpec(300, 300, (300, 300), 1, mean=(0.48235, 0.45882, 0.40784), std=(1 / 255,) * 3)
_LITE_INPUTS = InputSpec(320, 320, (320, 320), 1, mean=(0.5,) * 3, std=(0.5,) * 3)

FAMILY = Family(
    models={
        "ssd300_vgg16": ModelType(
            "box",
            SsdOptions,
            "vgg16",
            inputs=_VGG_INPUTS,
            trainable_stages=4,
            frozen_norm=False,
            limits={"detections_per_img": 200, "topk_candidates": 400},
        ),
        "ssdlite320_mobilenet_v3_large": ModelType(
            "box",
            SsdOptions,
            "mobilenet_v3_large",
            inputs=_LITE_INPUTS,
            backbone_stages=6,
            trainable_stages=6,
            frozen_norm=False,
            limits={"detections_per_img": 300, "topk_candidates": 300},
        ),
    }
)
