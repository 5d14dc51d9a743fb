"""Choose the settings that the user left open, from the data and from one another."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpu_detection.config import Config, Task, parse_config
from tpu_detection.config.families import custom
from tpu_detection.config.families.registry import MODELS, family_of
from tpu_detection.config.model import RESNETS
from tpu_detection.config.nested import flattened, nested
from tpu_detection.config.sections import own_optimizer
from tpu_detection.core.canvas import Size, round_up, smallest_canvas
from tpu_detection.core.specs import InputSpec
from tpu_detection.core.tiling import tile_size
from tpu_detection.data.for_training import Needs
from tpu_detection.data.loading.examples import training_objects
from tpu_detection.data.training_data import TrainingData
from tpu_detection.errors import InputError
from tpu_detection.evaluation.metrics import require_objects
from tpu_detection.models.backbones import with_backbone_shape
from tpu_detection.models.build import model_canvases
from tpu_detection.runtime.device import Device
from tpu_detection.training import schedule
from tpu_detection.training.planning.corrections import FLIPS, corrected
from tpu_detection.training.planning.request import CANVASES, MAX_SIZE, MIN_SIZE, Stated

logger = logging.getLogger(__name__)

_DETECTORS = {"box": "fasterrcnn", "mask": "maskrcnn", "keypoint": "keypointrcnn"}
_SMALL_OBJECT = 32
"""Pixels a side: the smallest anchor."""
_STEPS_AN_EPOCH = 16
_SHORT_RUN = 2000
"""Steps. Below this, compiling a second canvas for a TPU is not expected to pay."""
_FOLLOWING = ("optimizer.lr", "schedule.warmup_steps", "train.eval_every")
"""Chosen from other settings, unless a whole config leaves them at their defaults."""
_FROM_THE_DATA = (CANVASES, "model.num_classes", "data.object_slots", "data.pixel_range")
_NOTHING = Stated()


def needs_of(stated: Stated, device: Device) -> Needs:
    """This also checks the settings, before any data is read."""
    values = stated.values
    named = _model(values, "box", not device.is_accelerator) | values
    config = _parsed(named if stated.names_model else _first_weights(named) | named, stated)
    task = config.model.task if "model.name" in values else None
    has_channels = stated.names_model or "model.in_channels" in values
    return Needs(config.data, task, config.model.inputs.channels if has_channels else None, config.model.num_classes)


def choose_config(
    data: TrainingData, device: Device, stated: Stated = _NOTHING, earlier: Config | None = None
) -> Config:
    """earlier: the settings of a run that this one goes on with."""
    if earlier is None:
        require_objects(data.val, "Label some of them, or hold out others with data.val_fraction or a val split.")
    on_a_cpu, chips = not device.is_accelerator, device.chips
    values = _model(stated.values, data.task, on_a_cpu) | stated.values
    if not stated.names_model:
        values = _model_choices(data, values, on_a_cpu) | values
    if not stated.is_whole:
        values = _training(data, values, on_a_cpu, chips) | values

    open_keys = {*_FROM_THE_DATA, *stated.reopened, *(() if stated.is_whole else _FOLLOWING)}
    if not stated.names_model:
        open_keys |= {MAX_SIZE, MIN_SIZE} if data.tile else {MAX_SIZE}
    open_keys -= {key for key in open_keys for given in values if f"{given}.".startswith(f"{key}.")}
    if _is_resizable(values["model.name"]):
        values = _sizes(data, values, open_keys, on_a_cpu, stated) | values
    config = _parsed(values, stated)
    config = config.updated(**nested({key: value for key, value in _following(config, data) if key in open_keys}))
    if CANVASES in open_keys and _wants_one_canvas(config, data, device, stated):
        config = config.updated(data={"canvases": [_one_canvas(config, data)]})
    config = fit_to_data(config.model_copy(update={"model": with_backbone_shape(config.model)}), data)
    config, chosen = corrected(config, data, _steps(config, data), stated, earlier), config
    open_keys |= {key for key in chosen.differences(config) if key in FLIPS and key not in values}
    final = flattened(config.model_dump(mode="json", exclude_none=True))
    derived = {key: value for key, value in final if key in open_keys or key.rpartition(".")[0] in open_keys}
    return config.model_copy(update={"derived": derived})


def planned_size(data: TrainingData, device: Device, stated: Stated) -> tuple[InputSpec, dict[str, Any]]:
    """How the model would resize whole images, and the `model` keys that make it do so."""
    on_a_cpu = not device.is_accelerator
    values = _model(stated.values, data.task, on_a_cpu) | stated.values
    values = {key: value for key, value in values.items() if key.startswith("model.")}
    if not _is_resizable(values["model.name"]):
        return _parsed(values, stated).model.inputs, values
    open_keys = {*stated.reopened, *(() if stated.names_model else [MAX_SIZE])} - values.keys()
    values = _sizes(data, values, open_keys, on_a_cpu, stated) | values
    inputs = _parsed(values, stated).model.inputs
    return inputs, {MIN_SIZE: inputs.min_size} | values


def _is_resizable(name: str) -> bool:
    return "min_size" in MODELS[name].options.model_fields and name != custom.NAME


def count_classes(config: Config, data: TrainingData) -> int:
    """The model's outputs: the data's classes and the background."""
    needed, given = len(data.train.classes) + 1, config.model.num_classes
    if given is not None and given < needed:
        beyond = (
            f" {record.path} has label {each.label} ({data.train.classes[each.label - 1]!r})."
            for record in data.train.records + data.val.records
            for each in record.annotations
            if each.label >= given
        )
        raise InputError(
            f"model.num_classes is {given}, which allows labels up to {given - 1}, but the data has "
            f"{needed - 1} classes.{next(beyond, '')} Set it to {needed}, which counts the background, "
            "or remove it."
        )
    if given is not None and given > needed:
        logger.warning("model.num_classes is %d, but the data needs %d. The model gets %d.", given, needed, needed)
    return needed


def fit_to_data(config: Config, data: TrainingData) -> Config:
    """The config with its classes, canvases, slots and range of pixels filled in."""
    slots, most = config.data.object_slots, data.object_counts[-1]
    if slots is None or slots < most:
        if slots is not None:
            logger.warning("data.object_slots is %d, but an image has %d objects: raising it.", slots, most)
        slots = round_up(most, 8)
    return config.updated(
        model={"num_classes": count_classes(config, data)},
        data={"canvases": model_canvases(config), "object_slots": slots, "pixel_range": data.images.ranges},
    )


def _parsed(values: Mapping[str, Any], stated: Stated) -> Config:
    return parse_config(nested(values), stated.source)


def _model(values: Mapping[str, Any], task: Task, on_a_cpu: bool) -> dict[str, Any]:
    """The name and the backbone: on a CPU a ResNet-18, and otherwise torchvision's ResNet-50 detector."""
    is_shaped = any(f"model.{key}" in values for key in ("backbone", "channels", "stages"))
    is_open = is_shaped or (on_a_cpu and "model.weights" not in values)
    name = values.get("model.name", _DETECTORS[task] if is_open else f"{_DETECTORS[task]}_resnet50_fpn")
    chosen: dict[str, Any] = {"model.name": name}
    if (kind := MODELS.get(str(name))) and kind.takes_backbone:
        chosen["model.backbone"] = values.get("model.backbone", "resnet18" if on_a_cpu else "resnet50")
    return chosen


def _first_weights(values: Mapping[str, Any]) -> dict[str, Any]:
    if values.keys() & {"model.weights", "model.weights_backbone"} or values["model.name"] == custom.NAME:
        return {}
    if (backbone := values.get("model.backbone")) is None:
        kind = MODELS.get(str(values["model.name"]))
        return {} if kind and kind.hub_weights else {"model.weights": "COCO_V1"}
    return {"model.weights_backbone": f"timm/{backbone}.a1_in1k"} if backbone in RESNETS else {}


def _model_choices(data: TrainingData, values: Mapping[str, Any], on_a_cpu: bool) -> dict[str, Any]:
    name, is_new = values["model.name"], "model.weights" not in values
    if name == custom.NAME:
        return {}
    is_small = on_a_cpu and is_new and MODELS[name].takes_backbone
    for_a_cpu = family_of(name).cpu_options
    options = for_a_cpu(data.object_counts[0]) if is_small and for_a_cpu else {}
    chosen: dict[str, Any] = {f"model.options.{key}": value for key, value in options.items()}
    if is_small and data.task == "keypoint":  # At full width the keypoint head costs seven times the mask head.
        chosen["model.channels"] = 96
    if data.images.channels != 3:
        chosen["model.in_channels"] = data.images.channels
    return chosen | _first_weights(values)


def _training(data: TrainingData, values: Mapping[str, Any], on_a_cpu: bool, chips: int) -> dict[str, Any]:
    count, parts = len(data.examples), int(values.get("train.micro_batches", 1))
    # More images a chip would leave a small set only a few steps an epoch.
    per_chip = max(each for each in (1, 2, 4) if each == 1 or count >= _STEPS_AN_EPOCH * each * chips)
    chosen = round_up(max(chips if on_a_cpu else per_chip * chips, 2), chips * parts)
    steps_per_epoch = math.ceil(count / int(values.get("train.batch_size", chosen)))
    epochs, least_steps, most_steps = (6, 300, 3000) if on_a_cpu else (12, 500, 90_000)
    steps = min(max(epochs * steps_per_epoch, least_steps), most_steps)
    is_classic = values.get("model.backbone", RESNETS[0]) in RESNETS
    own = own_optimizer(MODELS[values["model.name"]].optimizer, values.get("optimizer.name"))
    return {
        "train.batch_size": chosen,
        "train.epochs": max(round(steps / steps_per_epoch), 1),
        "optimizer.name": family_of(values["model.name"]).optimizer if is_classic else "adamw",
        "optimizer.clip_norm": 10,
    } | dict(flattened({"optimizer": own}))


def _following(config: Config, data: TrainingData) -> list[tuple[str, Any]]:
    """None of them depends on the device, so a run's config.yaml repeats it anywhere."""
    batch, is_small = config.train.batch_size, config.model.backbone == "resnet18"
    if config.optimizer.name == "adamw":
        rate = 4e-4 * math.sqrt(batch / 2) if is_small else 1e-4 * math.sqrt(batch / 4)
    else:  # It grows with the batch up to 4 images, and by its root beyond: 16 get torchvision's 0.02.
        rate = min(0.0025 * batch, 0.005 * math.sqrt(batch)) * (2 if is_small else 1)
    steps = _steps(config, data)
    warm_up = min(max(steps // 20, min(steps // 5, 50)), 1000)
    eval_every = 1 if config.train.patience else math.ceil(config.train.epochs / 3)
    return list(zip(_FOLLOWING, (float(f"{rate:.3g}"), warm_up, eval_every), strict=True))


def _steps(config: Config, data: TrainingData) -> int:
    return schedule.total_steps(config, math.ceil(len(data.examples) / config.train.batch_size))


def _wants_one_canvas(config: Config, data: TrainingData, device: Device, stated: Stated) -> bool:
    if data.tile or stated.is_whole:
        return bool(data.tile) or len(stated.reopened.get(CANVASES) or ()) == 1
    return device.is_tpu and _steps(config, data) < _SHORT_RUN


def _one_canvas(config: Config, data: TrainingData) -> Size:
    inputs, records = config.model.inputs, data.train.records + data.val.records
    sizes = [inputs.resized(tile_size((r.height, r.width), data.tile), max(inputs.min_sizes)) for r in records]
    if not data.tile:
        return smallest_canvas(sizes, inputs.default_canvases())
    height, width = map(max, zip(*sizes, strict=True))
    return round_up(height, inputs.multiple), round_up(width, inputs.multiple)


def _sizes(
    data: TrainingData, values: Mapping[str, Any], open_keys: set[str], on_a_cpu: bool, stated: Stated
) -> dict[str, int]:
    model = _parsed({key: value for key, value in values.items() if key.startswith("model.")}, stated).model
    if model.options.has_one_size():
        is_tiled = MIN_SIZE in open_keys and data.tile
        return {MIN_SIZE: round_up(data.tile or 0, model.inputs.multiple)} if is_tiled else {}
    sizes, own = {}, model.type.inputs.min_sizes[-1]
    if MIN_SIZE in open_keys and data.tile:
        sizes[MIN_SIZE] = data.tile
    elif MIN_SIZE not in values and (MIN_SIZE in open_keys or not stated.names_model):
        sizes[MIN_SIZE] = _short_side(data, [min(each, own) for each in ((256, 384, 512) if on_a_cpu else (800,))])
    if MAX_SIZE in open_keys:
        short = max(_parsed({**values, **sizes}, stated).model.inputs.min_sizes)
        aspect = float(np.median([max(r.height, r.width) / min(r.height, r.width) for r in data.examples]))
        sizes[MAX_SIZE] = short if data.tile else round_up(round(short * min(aspect, 5 / 3)), 32)
    return sizes


def _short_side(data: TrainingData, candidates: list[int]) -> int:
    """The first candidate at which most objects are not small, without enlarging the typical image."""
    relative_sides = [
        math.sqrt((each.box[2] - each.box[0]) * (each.box[3] - each.box[1])) / min(record.height, record.width)
        for record in data.examples
        for each in training_objects(record)
    ]
    wanted = _SMALL_OBJECT / float(np.quantile(relative_sides, 0.25))
    stored = float(np.median([min(record.height, record.width) for record in data.examples]))
    side = next((size for size in candidates if size >= wanted), candidates[-1])
    return min(side, round_up(math.ceil(max(stored, wanted, 128)), 32))
