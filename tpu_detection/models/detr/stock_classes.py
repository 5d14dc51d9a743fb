"""Which class of transformers each model is. RF-DETR's box and mask models share a `model_type` and a config."""

from collections.abc import Iterable
from typing import Any

from tpu_detection.config.families.registry import base_name

_BOX_MODELS = ("detr", "rt_detr_v2", "d_fine", "rf_detr")
_MASK_MODELS = {"rf_detr_seg": "rf_detr"}


def name_of(model_type: object, class_names: Iterable[str]) -> str | None:
    """Return our name for a model of that type and of one of those classes, or None if it is not supported."""
    for each in map(str, class_names):
        if each.endswith("ForInstanceSegmentation"):
            return next((name for name, own in _MASK_MODELS.items() if own == model_type), None)
        if each.endswith("ForObjectDetection") and model_type in _BOX_MODELS:
            return str(model_type)
    return None


def model_type_of(name: str) -> str:
    return _MASK_MODELS.get(base_name(name), base_name(name))


def auto_class(name: str) -> Any:
    import transformers

    is_mask_model = base_name(name) in _MASK_MODELS
    return transformers.AutoModelForInstanceSegmentation if is_mask_model else transformers.AutoModelForObjectDetection
