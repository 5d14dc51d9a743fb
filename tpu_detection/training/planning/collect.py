"""Collect the explicit settings: those of the flags, the config, a passed model and the initial weights."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tpu_detection.config import KEYS, Config
from tpu_detection.config.families.registry import MODELS, base_name
from tpu_detection.config.model import IMAGENET, is_weights_place
from tpu_detection.config.nested import nested, set_values
from tpu_detection.errors import InputError
from tpu_detection.runs.saved_model import SavedModel
from tpu_detection.training.planning.initial_weights import recognise
from tpu_detection.training.planning.own_model import describe_model, is_custom
from tpu_detection.training.planning.preprocessing import keep_preprocessing, resampling_values
from tpu_detection.training.planning.published import follow_authors, name_size
from tpu_detection.training.planning.request import SKIP_BAD_IMAGES, Request
from tpu_detection.training.planning.settings import (
    ALWAYS_DERIVED,
    BACKBONE_MEAN,
    BACKBONE_STD,
    CANVASES,
    MAX_SIZE,
    MIN_SIZE,
    RECOMPUTED,
    Origin,
    Settings,
)

logger = logging.getLogger(__name__)

_NEVER_PINNED = (*ALWAYS_DERIVED, "data.tile", "model.name", "model.backbone", "model.vit", "model.resampling")


def collect(request: Request, weights: SavedModel | None = None, earlier: Config | None = None) -> Settings:
    """Stack the layers of a request, and leave the open keys to derive.py. earlier: the config of the resumed run."""
    settings, flags, model = Settings(request.source), request.flags, request.model
    cleared = [key for key, value in flags.items() if value is None]
    config = set_values(request.config)
    derived = {key.removeprefix("derived."): config.pop(key) for key in [*config] if key.startswith("derived.")}
    unedited = {key: config.pop(key) for key, value in derived.items() if config.get(key) == value}
    pinned = KEYS if request.has_complete_config else []
    if request.config_origin is Origin.EARLIER_RUN and flags.get("model.name") == base_name(config["model.name"]):
        flags = _without(flags, "model.name")

    if model is not None:
        _check_for_passed_model(request, config)
        config = _without(config, "model.") | set_values({"model.weights": request.weights_place})
        pinned = pinned or [key for key in KEYS if key.startswith("model.")]
        # With a fallback, the canvases are those of an earlier run, and may not suit this data.
        has_canvases = model.canvases and not model.canvas_fallback and CANVASES not in cleared
        settings.put(Origin.PASSED_MODEL, {CANVASES: model.canvases} if has_canvases else {})
        settings.put(Origin.PASSED_MODEL, set_values({"model": describe_model(model)}))
        settings.put(Origin.PASSED_MODEL, resampling_values(model.inputs.resampling))
        settings.recipe = model.optimizer_settings
        settings.most_positives = model.most_positives()
    elif (name := config.get("model.name")) and flags.get("model.name", name) != name:
        config = _for_other_model(config, flags["model.name"])
        pinned = [key for key in pinned if not key.startswith("model.")]
    if "model.weights" in flags:
        config = _without(config, "model.weights_backbone", "model.base_weights")
    if "train.epochs" in flags:
        config.pop("train.max_steps", None)  # It would cut the new length short.
    if request.has_complete_config:
        settings.previous = dict.fromkeys([CANVASES, *cleared]) | unedited
        _follow_flags(settings, config, flags)

    open_keys = {*_NEVER_PINNED, *settings.previous.keys() & RECOMPUTED}
    settings.put(Origin.DEFAULT, {key: None for key in pinned if key not in open_keys})
    settings.put(request.config_origin, {key: value for key, value in config.items() if key not in cleared})
    settings.put(Origin.FLAG, {key: value for key, value in flags.items() if key not in cleared})
    if model is None:
        name = name_size(settings, weights, earlier)
        follow_authors(settings, name, weights, earlier)
        if weights:
            settings.put(Origin.WEIGHTS, _from_weights(weights, name, settings))
            keep_preprocessing(settings, Origin.WEIGHTS, weights.config)
    return settings


def collect_for_rerun(request: Request, config: Config) -> Settings:
    """Return the settings that a run began with. They are not derived again, since other chips would get others."""
    skipping = {key: value for key, value in request.flags.items() if key == SKIP_BAD_IMAGES}
    return collect(replace(request, flags=skipping, model=None).with_config_of_run(config, {}), None, config)


def _check_for_passed_model(request: Request, config: Mapping[str, Any]) -> None:
    if refused := [key for key in request.flags if key.startswith("model.") and key != "model.weights"]:
        raise InputError(f"{refused[0]} cannot be set for a model that is passed. Build the model with it.")
    if "model.weights" in request.flags and not request.weights_place:
        raise InputError("For a model that is passed, weights is a path or a URL. Build it with torchvision's.")
    unused = {key for key in config if key.startswith("model.")} - {"model.weights" if request.weights_place else ""}
    if unused and not is_custom(config.get("model.name")):
        logger.warning("%s has a `model` section, which is not used, since a model was passed.", request.source)


def _follow_flags(settings: Settings, config: dict[str, Any], flags: Mapping[str, Any]) -> None:
    """Adapt the values that a config chose for its own length, optimiser and batch to flags that change those."""

    def changes(key: str) -> bool:
        return isinstance(flags.get(key), int) and isinstance(config.get(key), int) and flags[key] != config[key]

    if changes("train.epochs") and config.get("schedule.milestones") and "schedule.milestones" not in flags:
        factor = flags["train.epochs"] / config["train.epochs"]
        milestones = [max(round(factor * int(each)), 1) for each in config["schedule.milestones"]]
        settings.put(Origin.CORRECTED, {"schedule.milestones": milestones})
    if flags.get("optimizer.name", name := config.get("optimizer.name", "sgd")) != name:
        config.pop("optimizer.lr", None)
    if changes("train.batch_size") and "optimizer.lr" in config and "optimizer.lr" not in flags:
        logger.warning(
            "The learning rate stays %s, which %s sets for a batch of %s. Change it with --lr, or derive it with "
            "--set optimizer.lr=null.",
            *(config["optimizer.lr"], settings.source, config["train.batch_size"]),
        )


def _from_weights(weights: SavedModel, own_name: str | None, settings: Settings) -> dict[str, Any]:
    """Return the settings that the weights were trained with, as far as they suit the explicit ones."""
    if weights.model is None:
        section = recognise(weights, nested(settings.values).get("model", {}))
        return _without(set_values({"model": section}), "model.weights")
    values = set_values({"model": weights.model | {"name": own_name}, "data": weights.data})
    if (name := settings.get("model.name", values["model.name"])) != values["model.name"]:
        base, old, new = values.get("model.base_weights"), MODELS[values["model.name"]], MODELS.get(str(name))
        is_alike = new is not None and old.weights_without_eps and old.weights_without_eps == new.weights_without_eps
        # RF-DETR's box and mask models have the same layers, but for the mask head.
        has_same_layers = new is not None and not new.size_of and new.options is old.options and new.task != old.task
        layers = {key: value for key, value in values.items() if key.startswith("model.options.architecture.")}
        values = _for_other_model(values, name) | (layers if has_same_layers else {})
        values |= {"model.base_weights": base if is_alike else IMAGENET} if base else {}
    elif is_custom(name):
        raise InputError(f"{weights.source} is of a model that was built in Python. Pass one like it as `model`.")
    if settings.get("model.backbone", values.get("model.backbone")) != values.get("model.backbone"):
        values = _without(values, "model.vit.", BACKBONE_MEAN, BACKBONE_STD)
    if (settings.get("data.tile", values.get("data.tile")) or None) != values.get("data.tile"):
        return _without(values, MIN_SIZE, MAX_SIZE)
    return _without(values, MAX_SIZE) if MIN_SIZE in settings else values


def _for_other_model(values: Mapping[str, Any], name: Any) -> dict[str, Any]:
    """Drop the `model` keys that do not suit the model `name`."""
    old, new, kept = MODELS.get(str(values.get("model.name"))), MODELS.get(str(name)), set()
    if old and new:
        kept = {"model.in_channels", "model.num_classes", *(f"model.options.{key}" for key in new.options.model_fields)}
        if old.takes_backbone and new.takes_backbone:
            kept |= {key for key in values if key.count(".") == 1 or key.startswith("model.vit.")} - {"model.name"}
        if is_weights_place(values.get("model.weights")):
            kept.add("model.weights")
    return {key: value for key, value in values.items() if key in kept or not key.startswith("model.")}


def _without(values: Mapping[str, Any], *prefixes: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not key.startswith(prefixes)}
