"""The arguments of `train` as the user gave them, and the digest that identifies a rerun of the same command."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tpu_detection.config import Config, parse_config, read_settings
from tpu_detection.config.families.registry import MODELS
from tpu_detection.config.model import is_weights_place
from tpu_detection.config.nested import flattened, merged, nested, set_values
from tpu_detection.credentials import without_secrets
from tpu_detection.errors import InputError
from tpu_detection.models.detector import Detector
from tpu_detection.training.planning.own_model import describe_model
from tpu_detection.training.planning.settings import CANVASES, MAX_SIZE, MIN_SIZE, Origin, digest

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]
SKIP_BAD_IMAGES = "data.skip_bad_images"
_IN_PYTHON = "The config"


@dataclass(frozen=True)
class Request:
    """A config, flags and perhaps a passed model. Paths and hardware are left out, since a rerun may change them."""

    config: dict[str, Any] | None
    flags: Mapping[str, Any]
    """Maps keys such as `train.epochs` to values. None clears the config's value."""
    model: Detector | None = None
    source: str = "The settings"
    config_origin: Origin = Origin.CONFIG

    @staticmethod
    def of(config: ConfigSource | None, flags: Mapping[str, Any], model: Detector | None = None) -> "Request":
        if config is None:
            return Request(None, flags, model)
        if isinstance(config, Config | Mapping):
            sections = config.model_dump(mode="json") if isinstance(config, Config) else dict(config)
            return Request(sections, flags, model, _IN_PYTHON)
        return Request(read_settings(config), flags, model, without_secrets(str(config)))

    def with_config_of_run(self, config: Config, recomputed: Mapping[str, Any]) -> "Request":
        request = Request.of(config.model_copy(update={"derived": recomputed}), self.flags, self.model)
        return replace(request, config_origin=Origin.EARLIER_RUN)

    def with_hub_weights(self) -> "Request":
        """Add the pretrained weights that `--model` alone implies. Those of the Hub also define the model's layers."""
        values, kind = set_values(self.config), MODELS.get(str(name := self.flags.get("model.name")))
        if kind and kind.hub_weights and values.get("model.name") != name and "model.weights" not in values:
            return replace(self, flags={"model.weights": kind.hub_weights, **self.flags})
        return self

    @property
    def has_complete_config(self) -> bool:
        """True if the config names a model, and also its backbone where the model needs one."""
        values = set_values(self.config)
        kind = MODELS.get(str(values.get("model.name")))
        return kind is not None and (not kind.takes_backbone or "model.backbone" in values)

    @property
    def weights_place(self) -> str | None:
        weights = (set_values(self.config) | dict(self.flags)).get("model.weights")
        return weights if is_weights_place(weights) else None

    @cached_property
    def digest(self) -> str:
        """Runs store this digest, so a later release must compute the same one."""
        place = self.weights_place
        return self._with_weights(place and without_secrets(place))._digest()

    def began(self, digest: str, config: Config) -> bool:
        """True if this request began the run with that digest and config. Adding --skip-bad-images is allowed."""
        requests = [self, replace(self, flags={k: v for k, v in self.flags.items() if k != SKIP_BAD_IMAGES})]
        requests += [each._with_first_recipe() for each in requests]
        if any(each.digest == digest for each in requests):
            return True
        # Earlier releases stored a URL with its token, and took the digest of that.
        if (stored := config.model.weights) and without_secrets(stored) == without_secrets(self.weights_place or ""):
            return any(each._with_weights(stored)._digest() == digest for each in requests)
        return False

    def _with_first_recipe(self) -> "Request":
        """Give the backbone the factor that these two models defaulted to at first, which a stored digest includes."""
        values = set_values(self.config)
        if (name := values.get("model.name")) not in ("rt_detr_v2", "d_fine"):
            return self
        # A Config that was passed in Python has its defaults filled in.
        default = MODELS[name].optimizer["backbone_lr_scale"] if self.source == _IN_PYTHON else None
        if values.get("optimizer.backbone_lr_scale", default) != default or values.get("optimizer.name") == "sgd":
            return self
        return replace(self, config=merged(self.config, {"optimizer": {"backbone_lr_scale": 0.1}}))

    def _with_weights(self, place: str | None) -> "Request":
        if place == self.weights_place:
            return self
        if "model.weights" in self.flags:
            return replace(self, flags={**self.flags, "model.weights": place})
        return replace(self, config=merged(self.config, {"model": {"weights": place}}))

    def _digest(self) -> str:
        sections = self.config
        if sections and self.has_complete_config:
            sections = parse_config(sections, self.source).model_dump(exclude_defaults=True)
            if not sections["model"].get("options"):
                sections["model"].pop("options", None)
        own = [] if self.model is None else [describe_model(self.model)]
        return digest(sections, merged({"train": {}, "data": {}}, nested(self.flags)), *own)


def as_flags(named: Mapping[str, Any], overrides: Mapping[str, Any] | None, image_size: Any) -> dict[str, Any]:
    """Combine the arguments of `train` by config key. In `named`, None marks an argument that was left out."""
    flags = {key: value for key, value in named.items() if value is not None}
    if image_size is not None:
        sides = re.split(r"\s*[xX,]\s*", image_size.strip()) if isinstance(image_size, str) else image_size
        sides = list(sides) if isinstance(sides, list | tuple) else [sides]
        if len(sides) > 2 or not all(str(side).isdecimal() and int(side) for side in sides):
            raise InputError(f"The image size is {image_size!r}. Give the short side, as 512, or both, as 512x768.")
        flags |= {MIN_SIZE: min(map(int, sides)), MAX_SIZE: max(map(int, sides)) if len(sides) == 2 else None}
    for key, value in flattened(overrides or {}):
        if flags.get(key) not in (None, value):
            raise InputError(f"{key} is given twice, as {flags[key]!r} and as {value!r}. Remove one.")
        flags[key] = value
    if flags.keys() & {MIN_SIZE, MAX_SIZE, "data.tile"}:
        flags.setdefault(CANVASES, None)
    if isinstance(weights := flags.get("model.weights"), str | os.PathLike):
        # A run folder may have a name like those of torchvision's weights.
        is_folder = not is_weights_place(text := os.fspath(weights)) and os.path.exists(text)
        flags["model.weights"] = os.path.join(os.curdir, text) if is_folder else text
    return flags
