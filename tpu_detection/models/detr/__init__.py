"""DETR, RT-DETRv2, D-FINE and RF-DETR, made of transformers' layers. They predict a set of boxes, and need no NMS."""

from typing import TYPE_CHECKING

from tpu_detection.config.families.detr import DetrOptions, RfDetrOptions, RtDetrOptions
from tpu_detection.config.families.family import Family, LabelSpace, ModelType
from tpu_detection.core.specs import InputSpec

if TYPE_CHECKING:
    from tpu_detection.config import ModelConfig
    from tpu_detection.models.detector import Detector

_UNNORMALISED = InputSpec(640, 640, (640, 640), mean=(0, 0, 0), std=(1, 1, 1))
_ADAMW = {"name": "adamw", "lr": 1e-4, "weight_decay": 1e-4, "backbone_lr_scale": 0.1, "clip_norm": 0.1}
_AVERAGED = _ADAMW | {"norm_weight_decay": 0.0, "ema": 0.9999}


def _build(settings: "ModelConfig", labels: LabelSpace, load_weights: bool) -> "Detector":
    from tpu_detection.models.detr.convert import build

    return build(settings, labels.num_classes)


FAMILY = Family(
    models={
        "detr": ModelType("box", DetrOptions, optimizer=_ADAMW, hub_weights="hf://facebook/detr-resnet-50"),
        "rt_detr_v2": ModelType(
            "box",
            RtDetrOptions,
            inputs=_UNNORMALISED,
            trainable_stages=5,
            optimizer=_AVERAGED,
            hub_weights="hf://PekingU/rtdetr_v2_r18vd",
        ),
        "d_fine": ModelType(
            "box",
            RtDetrOptions,
            inputs=_UNNORMALISED,
            trainable_stages=5,
            optimizer=_AVERAGED | {"lr": 2e-4},
            hub_weights="hf://ustc-community/dfine-small-coco",
        ),
        "rf_detr": ModelType(
            "box",
            RfDetrOptions,
            inputs=InputSpec(560, 560, (560, 560), multiple=56),
            backbone_stages=1,
            trainable_stages=1,
            optimizer=_ADAMW | {"backbone_lr_scale": 1.5, "ema": 0.993},
            hub_weights="hf://Roboflow/rf-detr-small",
        ),
    },
    exports=("transformers", "pt2", "onnx", "stablehlo"),
    build=_build,
)
