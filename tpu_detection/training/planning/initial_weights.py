"""Recognise the model that a bare file of initial weights belongs to, by the names and shapes of its layers."""

import logging
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from tpu_detection.config import parse_config
from tpu_detection.config.families.registry import MODELS
from tpu_detection.config.model import IMAGENET, RESNETS
from tpu_detection.config.nested import Sections
from tpu_detection.errors import InputError
from tpu_detection.models.build import build_model
from tpu_detection.models.transfer import COUNTER
from tpu_detection.runs.saved_model import SavedModel

logger = logging.getLogger(__name__)

_LEAST_LIKENESS = 0.75


def recognise(weights: SavedModel, explicit: Sections) -> Sections:
    """Return the `model` section whose layers best match the weights, among those that agree with `explicit`."""
    shapes = _shapes(weights.state)
    is_frozen = not any(key.startswith("backbone.") and COUNTER in key for key in weights.state)

    def likeness(section: Sections) -> float:
        with torch.device("meta"):
            own = _shapes(build_model(parse_config({"model": section}, "The model"), 2).state_dict())
        return (len(own & shapes) + len(dict(own).keys() & dict(shapes).keys())) / 2 / max(len(own), len(shapes))

    sections = [each | {"weights": "./file"} for each in _candidates(explicit, is_frozen)]
    best, score = max(((each, likeness(each)) for each in sections), key=lambda pair: pair[1], default=({}, 0))
    if "name" not in explicit:
        if score < _LEAST_LIKENESS:
            raise InputError(
                f"{weights.source} is like none of torchvision's detectors. Name its model with --model, describe it "
                "with --config, or pass the model to tpu_detection.train. For a classifier's weights, set "
                "model.weights_backbone."
            )
        logger.info(
            "%s has the layers of %s.", weights.source, " ".join(filter(None, [best["name"], best["backbone"]]))
        )
    return best or {"base_weights": IMAGENET if is_frozen else None}


def _candidates(explicit: Sections, is_frozen: bool) -> Iterator[Sections]:
    """Yield the possible `model` sections. torchvision's own builders come first, and so win a tie."""
    for name, kind in sorted(MODELS.items(), key=lambda item: item[1].takes_backbone):
        if explicit.get("name", name) == name and not explicit.get("backbone"):
            # Where norms stay trainable, the base can change the layers' widths.
            bases = [IMAGENET if is_frozen else None] if kind.frozen_norm else [IMAGENET, None]
            for backbone in RESNETS if kind.takes_backbone else [None] if kind.backbone else []:
                yield from ({"name": name, "backbone": backbone, "base_weights": base} for base in bases)


def _shapes(state: Mapping[str, Tensor]) -> set[tuple[str, torch.Size]]:
    return {(key, value.shape) for key, value in state.items() if COUNTER not in key}
