"""What the user asked `train` for: a config, flags over it, and perhaps a model or weights to start from."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tpu_detection.config import Config, parse_config, read_settings
from tpu_detection.config.families import custom
from tpu_detection.config.families.registry import MODELS
from tpu_detection.config.model import IMAGENET, is_weights_place
from tpu_detection.config.nested import Settings, flattened, merged, nested
from tpu_detection.config.sections import own_optimizer
from tpu_detection.credentials import without_secrets
from tpu_detection.errors import InputError
from tpu_detection.models.detector import Detector
from tpu_detection.training.planning.initial_weights import FirstWeights, recognise
from tpu_detection.training.planning.own_model import describe_model
from tpu_detection.training.planning.resume import digest

logger = logging.getLogger(__name__)

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]
MIN_SIZE, MAX_SIZE, CANVASES = "model.options.min_size", "model.options.max_size", "data.canvases"
SKIP_BAD_IMAGES = "data.skip_bad_images"


@dataclass(frozen=True)
class Stated:
    """The settings that are not the trainer's to choose."""

    values: dict[str, Any] = field(default_factory=dict)
    """By keys such as `train.epochs`."""
    is_whole: bool = False
    """Whether a config names a whole model. Keys that it omits then have their defaults, and are not chosen."""
    names_model: bool = False
    """Whether that model still stands, which --model can undo."""
    reopened: Mapping[str, Any] = field(default_factory=dict)
    """Keys to work out again in a whole config, each with its earlier value."""
    source: str = "The settings"
    flags: frozenset[str] = frozenset()
    """The keys that flags set, and not a config or weights, which may have been made for other data."""


@dataclass(frozen=True)
class Request:
    """It leaves out paths and hardware, which may differ when a run is resumed."""

    config: Settings | None
    flags: Mapping[str, Any]
    """By keys such as `train.epochs`. None reopens a key."""
    model: Detector | None = None
    """One that was passed in Python."""
    source: str = "The settings"

    @staticmethod
    def of(config: ConfigSource | None, flags: Mapping[str, Any], model: Detector | None) -> "Request":
        if config is None:
            return Request(None, flags, model)
        if isinstance(config, Config):
            return Request(config.model_dump(mode="json"), flags, model, "The config")
        if isinstance(config, Mapping):
            return Request(dict(config), flags, model, "The config")
        if not isinstance(settings := read_settings(config), dict):
            parse_config(settings, str(config))  # It says what is wrong.
        return Request(settings, flags, model, without_secrets(str(config)))

    def with_hub_weights(self) -> "Request":
        """`--model` alone means pretrained weights. Those of the Hub also say what the model's layers are."""
        stated, kind = _values(self.config), MODELS.get(str(name := self.flags.get("model.name")))
        if (
            not (kind and kind.hub_weights)
            or "model.weights" in {*stated, *self.flags}
            or stated.get("model.name") == name
        ):
            return self
        return replace(self, flags={**self.flags, "model.weights": kind.hub_weights})

    @property
    def digest(self) -> str:
        """It names the default run folder, so a later release must compute the same."""
        place = self.weights_place
        return self._with_weights(place and without_secrets(place))._digest()

    def began(self, digest: str, config: Config) -> bool:
        """Whether it is the request of the run with that digest and config, or that with --skip-bad-images added."""
        requests = [self, replace(self, flags={k: v for k, v in self.flags.items() if k != SKIP_BAD_IMAGES})]
        digests = [each.digest for each in requests]
        # Earlier releases stored a URL with its token, and took the digest of that.
        if (stored := config.model.weights) and without_secrets(stored) == without_secrets(self.weights_place or ""):
            digests += [each._with_weights(stored)._digest() for each in requests]
        return digest in digests

    @property
    def weights_place(self) -> str | None:
        weights = (_values(self.config) | dict(self.flags)).get("model.weights")
        return weights if is_weights_place(weights) else None

    def stated(self, weights: FirstWeights | None) -> Stated:
        """Flags lie over the config, and that over what `weights` bring."""
        values = _values(self.config)
        is_whole = names_model = _names_whole_model(values)
        earlier = {key.removeprefix("derived."): values.pop(key) for key in [*values] if key.startswith("derived.")}
        reopened = {key: values.pop(key) for key, value in earlier.items() if values.get(key) == value}
        if self.model is not None:
            values = self._for_own_model(values)
        elif "model.name" in values and self.flags.get("model.name", values["model.name"]) != values["model.name"]:
            values, names_model = _without(values, "model.") | _for_model(values, self.flags["model.name"]), False
        if "model.weights" in self.flags:
            values = _without(values, "model.weights_backbone", "model.base_weights")
        if "train.epochs" in self.flags:
            values.pop("train.max_steps", None)  # It would cut the new length short.
        if is_whole:
            reopened = dict.fromkeys(self._cleared) | reopened
            self._follow_flags(values)
        values = {key: value for key, value in (values | dict(self.flags)).items() if key not in self._cleared}
        if self.model is not None and not is_whole:
            own = own_optimizer(self.model.optimizer_settings, values.get("optimizer.name"))
            values = _values({"optimizer": own}) | values
        if weights and self.model is None:
            values = _brought_by(weights, values) | values
        reopened = {key: value for key, value in reopened.items() if key not in values}
        return Stated(
            values, is_whole, names_model, reopened, self.source, frozenset(self.flags.keys() - self._cleared)
        )

    @property
    def _cleared(self) -> set[str]:
        return {key for key, value in self.flags.items() if value is None}

    def _with_weights(self, place: str | None) -> "Request":
        if place == self.weights_place:
            return self
        if "model.weights" in self.flags:
            return replace(self, flags={**self.flags, "model.weights": place})
        return replace(self, config=merged(self.config, {"model": {"weights": place}}))

    def _digest(self) -> str:
        settings = self.config
        if settings is not None and _names_whole_model(_values(settings)):
            settings = parse_config(settings, self.source).model_dump(exclude_defaults=True)
            if not settings["model"].get("options"):
                settings["model"].pop("options", None)
        own = [] if self.model is None else [describe_model(self.model)]
        return digest(settings, merged({"train": {}, "data": {}}, nested(self.flags)), *own)

    def _for_own_model(self, values: dict[str, Any]) -> dict[str, Any]:
        assert self.model is not None
        if refused := [key for key in self.flags if key.startswith("model.") and key != "model.weights"]:
            raise InputError(f"{refused[0]} cannot be set for a model that is passed. Build the model with it.")
        if "model.weights" in self.flags and not self.weights_place:
            raise InputError("For a model that is passed, weights is a path or a URL. Build it with torchvision's.")
        place = {"model.weights": self.weights_place} if self.weights_place else {}
        if values.get("model.name") != custom.NAME and any(k.startswith("model.") and k not in place for k in values):
            logger.warning("%s has a `model` section, which is not used, since a model was passed.", self.source)
        # Those of an earlier run may not suit this data.
        canvases = {CANVASES: self.model.canvases} if self.model.canvases and not self.model.canvas_fallback else {}
        return canvases | _without(values, "model.") | _values({"model": describe_model(self.model)}) | place

    def _follow_flags(self, values: dict[str, Any]) -> None:
        """What a config states was meant for its own length and batch."""

        def changes(key: str) -> bool:
            return (
                isinstance(self.flags.get(key), int)
                and isinstance(values.get(key), int)
                and self.flags[key] != values[key]
            )

        if changes("train.epochs") and values.get("schedule.milestones"):
            factor = self.flags["train.epochs"] / values["train.epochs"]
            values["schedule.milestones"] = [
                max(round(factor * int(each)), 1) for each in values["schedule.milestones"]
            ]
        if self.flags.get("optimizer.name", name := values.get("optimizer.name", "sgd")) != name:
            values.pop("optimizer.lr", None)
        if changes("train.batch_size") and "optimizer.lr" in values and "optimizer.lr" not in self.flags:
            logger.warning(
                "The rate stays %s, which %s sets for a batch of %s. Change it with --lr, or have it worked out with "
                "--set optimizer.lr=null.",
                *(values["optimizer.lr"], self.source, values["train.batch_size"]),
            )


def as_flags(named: Mapping[str, Any], overrides: Mapping[str, Any] | None, image_size: Any) -> dict[str, Any]:
    """named: by key, with None for an argument that was left out."""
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
        # A run folder may be called like torchvision's weights.
        is_folder = not is_weights_place(text := os.fspath(weights)) and os.path.exists(text)
        flags["model.weights"] = os.path.join(os.curdir, text) if is_folder else text
    return flags


def _values(settings: Settings | None) -> dict[str, Any]:
    """A section whose keys are all commented out reads as null, and so does an unset key of a `Config`."""
    return {key: value for key, value in flattened(settings or {}) if value is not None}


def _names_whole_model(values: Mapping[str, Any]) -> bool:
    kind = MODELS.get(str(values.get("model.name")))
    return kind is not None and (not kind.takes_backbone or "model.backbone" in values)


def _without(values: Mapping[str, Any], *prefixes: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not key.startswith(prefixes)}


def _for_model(values: Mapping[str, Any], name: Any) -> dict[str, Any]:
    """The keys of a `model` section that also suit the model `name`."""
    old, new = MODELS.get(str(values.get("model.name"))), MODELS.get(str(name))
    if not (old and new):
        return {}
    kept = ["model.in_channels", "model.num_classes", *(f"model.options.{key}" for key in new.options.model_fields)]
    if old.takes_backbone and new.takes_backbone:
        kept += [key for key in values if key.count(".") == 1 and key != "model.name" and key.startswith("model.")]
        kept += [key for key in values if key.startswith("model.vit.")]
    if is_weights_place(values.get("model.weights")):
        kept.append("model.weights")
    return {key: values[key] for key in kept if key in values}


def _brought_by(weights: FirstWeights, stated: Mapping[str, Any]) -> dict[str, Any]:
    if weights.model is None:
        return _without(_values({"model": recognise(weights, nested(stated).get("model", {}))}), "model.weights")
    values = _values({"model": weights.model, "data": weights.data})
    if (name := stated.get("model.name", values["model.name"])) != values["model.name"]:
        base, old, new = values.get("model.base_weights"), MODELS[values["model.name"]], MODELS.get(str(name))
        is_alike = new is not None and old.weights_without_eps and old.weights_without_eps == new.weights_without_eps
        values = _without(values, "model.") | _for_model(values, name)
        values |= {"model.base_weights": base if is_alike else IMAGENET} if base else {}
    elif name == custom.NAME:
        raise InputError(f"{weights.source} is of a model that was built in Python. Pass one like it as `model`.")
    if stated.get("model.backbone", values.get("model.backbone")) != values.get("model.backbone"):
        values = _without(values, "model.vit.")
    if (stated.get("data.tile", values.get("data.tile")) or None) != values.get("data.tile"):
        return _without(values, MIN_SIZE, MAX_SIZE)
    return _without(values, MAX_SIZE) if MIN_SIZE in stated else values
