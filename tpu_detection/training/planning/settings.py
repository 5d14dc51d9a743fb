"""The settings of a run, each with the layer that it came from.

Precedence: correction > flag > config or earlier run > passed model > weights > pinned default > recipe > derived.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple

from tpu_detection.config import Config, parse_config
from tpu_detection.config.nested import nested
from tpu_detection.config.schema import parse_sections

MIN_SIZE, MAX_SIZE, CANVASES = "model.options.min_size", "model.options.max_size", "data.canvases"
BATCH_SIZE, PRECISION, HEAD_SLOTS = "train.batch_size", "train.precision", "train.head_slots"
BACKBONE_MEAN, BACKBONE_STD = "model.backbone_mean", "model.backbone_std"
_OF_THE_DATA = ("model.num_classes", "data.object_slots", "data.pixel_range")
ANCHOR_SIZES, ASPECT_RATIOS = "model.options.anchor_sizes", "model.options.aspect_ratios"
ALWAYS_DERIVED = (CANVASES, HEAD_SLOTS, PRECISION, BACKBONE_MEAN, BACKBONE_STD, *_OF_THE_DATA)
"""These keys are derived even where a complete config omits them."""
_RATES = ("optimizer.lr", "optimizer.backbone_lr_scale")
RECOMPUTED = (*ALWAYS_DERIVED, MIN_SIZE, MAX_SIZE, *_RATES, "schedule.warmup_steps", "train.eval_every")
"""A run's config.yaml lists these under `derived`, so that they follow the values that the user edits."""

Values = Mapping[str, Any]
"""Settings by key, as a rule returns them."""


class Origin(IntEnum):
    """The layers, from the weakest to the strongest."""

    DERIVED = 1
    RECIPE = 2
    DEFAULT = 3
    """A config that names a complete model pins the keys that it omits to their defaults."""
    WEIGHTS = 4
    PASSED_MODEL = 5
    EARLIER_RUN = 6
    CONFIG = 7
    FLAG = 8
    CORRECTED = 9


class Setting(NamedTuple):
    value: Any
    origin: Origin


@dataclass
class Settings:
    """Maps keys such as `train.epochs` to their values and origins. A value of None stands for the default."""

    source: str = "The settings"
    """What error messages call the settings."""
    entries: dict[str, Setting] = field(default_factory=dict)
    previous: dict[str, Any] = field(default_factory=dict)
    """The keys that a complete config wants recomputed, with the values that it had derived for them, if any."""
    recipe: Mapping[str, Any] = field(default_factory=dict)
    """The `optimizer_settings` of a model that was passed in Python."""
    most_positives: int | None = None
    """The most positive RoIs that an R-CNN samples for an image, if one was passed in Python."""

    def put(self, origin: Origin, values: Mapping[str, Any]) -> None:
        """Set each key, unless it is already set by this layer or a stronger one."""
        for key, value in values.items():
            if all(each.origin < origin for each in self._at(key)):
                self.entries.pop(key, None)  # A list that replaces a mapping must come after the mapping's keys.
                self.entries[key] = Setting(value, origin)

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def __contains__(self, key: str) -> bool:
        return any(each.value is not None for each in self._at(key))

    def origin(self, key: str) -> Origin:
        return max((each.origin for each in self._at(key) if each.value is not None), default=Origin.DEFAULT)

    def is_open(self, key: str) -> bool:
        """True if no layer has set or pinned the key, so that a rule may derive it."""
        return not self._at(key)

    def is_explicit(self, key: str) -> bool:
        return self.origin(key) > Origin.DEFAULT

    @property
    def values(self) -> dict[str, Any]:
        return {key: each.value for key, each in self.entries.items() if each.value is not None}

    def copy(self) -> "Settings":
        return replace(self, entries=dict(self.entries))

    def config(self) -> Config:
        return parse_config(nested(self.values), self.source)

    def sections(self, *names: str) -> Config:
        """Return a config that holds only these sections, for a rule that runs before the others are complete."""
        return parse_sections(nested(self.values), names, self.source)

    def _at(self, key: str) -> list[Setting]:
        """Return the key's entry and those below it, as `data.pixel_range.float` is below `data.pixel_range`."""
        return [each for name, each in self.entries.items() if name == key or name.startswith(f"{key}.")]


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()
