"""Record how a model's published weights want their pixels, so that loading the run needs no download.

A stored model that lacks these keys was trained without them. So whatever resumes it, or starts from its weights, takes
over their absence too.
"""

from collections.abc import Mapping
from typing import Any

from tpu_detection.config import Config
from tpu_detection.config.nested import set_values
from tpu_detection.models.backbones.normalisation import stated_normalisation
from tpu_detection.training.planning.settings import BACKBONE_MEAN, BACKBONE_STD, Origin, Settings

_KEYS = (BACKBONE_MEAN, BACKBONE_STD)


def choose_preprocessing(settings: Settings, *_: object) -> Mapping[str, Any]:
    model = settings.sections("model").model
    usual = model.type.inputs
    if not settings.is_open(BACKBONE_MEAN) or (model.options.image_mean and model.options.image_std):
        return {}
    stated = stated_normalisation(model)
    if stated is None or stated == (usual.mean, usual.std):
        return {}
    return {BACKBONE_MEAN: stated[0], BACKBONE_STD: stated[1]}


def keep_preprocessing(settings: Settings, origin: Origin, stored: Config | None) -> None:
    """Pin the keys to what a stored model has, as far as the settings name the same model."""
    if stored is None or settings.get("model.backbone", stored.model.backbone) != stored.model.backbone:
        return
    values = set_values(stored.model.model_dump(mode="json"), "model.")
    settings.put(origin, {key: values.get(key) for key in _KEYS})
