"""Record how a model's published weights want their pixels, so that loading the run needs no download.

A stored model that lacks these keys was trained without them. So whatever resumes it, or starts from its weights, takes
over their absence too.
"""

from dataclasses import astuple, fields
from typing import Any

from tpu_detection.config import Config
from tpu_detection.config.nested import set_values
from tpu_detection.core.specs import Resampling
from tpu_detection.models.backbones.normalisation import stated_normalisation
from tpu_detection.training.planning.settings import BACKBONE_MEAN, BACKBONE_STD, Origin, Settings, Values

_RESAMPLING = [f"model.resampling.{field.name}" for field in fields(Resampling)]


def choose_preprocessing(settings: Settings, *_: object) -> Values:
    model = settings.sections("model").model
    usual, values = model.type.inputs, resampling_values(model.usual_resampling)
    if not settings.is_open(BACKBONE_MEAN) or (model.options.image_mean and model.options.image_std):
        return values
    if (stated := stated_normalisation(model)) and stated != (usual.mean, usual.std):
        values[BACKBONE_MEAN], values[BACKBONE_STD] = stated
    return values


def resampling_values(resampling: Resampling) -> dict[str, Any]:
    """Return the keys that record a resampling. torchvision's needs none."""
    return {} if resampling == Resampling() else dict(zip(_RESAMPLING, astuple(resampling), strict=True))


def keep_preprocessing(settings: Settings, origin: Origin, stored: Config | None) -> None:
    """Pin the keys to what a stored model has, as far as the settings name the same backbone or model."""
    if stored is None:
        return
    values = set_values(stored.model.model_dump(mode="json"), "model.")
    for part, keys in (("model.backbone", [BACKBONE_MEAN, BACKBONE_STD]), ("model.name", _RESAMPLING)):
        if settings.get(part) == values.get(part):
            settings.put(origin, {key: values.get(key) for key in keys})
