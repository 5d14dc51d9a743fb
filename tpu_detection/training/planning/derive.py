"""Derive the settings that are still open, from the data, the device and one another.

To add a rule, write a function that returns values by key, and list it in `RULES` after the rules that it reads from.
"""

import math
from collections.abc import Callable
from typing import Any

from tpu_detection.config import Config, ModelConfig, Task
from tpu_detection.config.families import detr
from tpu_detection.config.families.rcnn import RcnnOptions
from tpu_detection.config.families.registry import MODELS, family_of
from tpu_detection.config.model import RESNETS
from tpu_detection.config.nested import set_values
from tpu_detection.core.canvas import round_up
from tpu_detection.data.for_training import Needs
from tpu_detection.data.loading.examples import training_objects
from tpu_detection.data.training_data import TrainingData
from tpu_detection.evaluation.metrics import require_objects
from tpu_detection.models.backbones import with_backbone_shape
from tpu_detection.runtime.device import Device
from tpu_detection.training.planning.canvases import choose_canvases
from tpu_detection.training.planning.corrections import FLIPS, correct, steps_per_epoch, total_steps
from tpu_detection.training.planning.detr_augmentation import detr_augmentation, size_reach
from tpu_detection.training.planning.image_size import choose_anchors, choose_max_size, choose_min_size
from tpu_detection.training.planning.long_runs import regularise
from tpu_detection.training.planning.optimization import choose_learning_rate, choose_optimizer, train_new_heads
from tpu_detection.training.planning.own_model import is_custom
from tpu_detection.training.planning.preprocessing import choose_preprocessing, keep_preprocessing
from tpu_detection.training.planning.settings import (
    ANCHOR_SIZES,
    ASPECT_RATIOS,
    BATCH_SIZE,
    CANVASES,
    HEAD_SLOTS,
    MAX_SIZE,
    MIN_SIZE,
    PRECISION,
    RECOMPUTED,
    Origin,
    Settings,
    Values,
)

Rule = Callable[[Settings, TrainingData, Device], Values]

_DETECTORS = {"box": "fasterrcnn", "mask": "maskrcnn", "keypoint": "keypointrcnn"}
_LEAST_STEPS_PER_EPOCH = 16
_ROIS_PER_OBJECT = 3
"""The mask or keypoint head gets this many slots for each object of the average training image."""
_USABLE_MEMORY = 0.75
_SHAPING = ("model.name", "model.backbone", "model.stages", MIN_SIZE, MAX_SIZE)
_HEAD_KEYS = (
    "model.trainable_backbone_layers",
    *(f"model.options.{key}" for key in ("bbox_reg_weights", "box_batch_size_per_image", "box_positive_fraction")),
)
_MOST_HELD_OUT = 5000
"""COCO validates on as many. More would hardly sharpen the score, and would be missing from training."""


def choose_config(data: TrainingData, device: Device, settings: Settings, earlier: Config | None = None) -> Config:
    """Complete `settings` in place and return the config. `earlier` is that of the run that is being resumed."""
    if earlier is None:
        require_objects(data.val, "Label some of them, or hold out others with data.val_fraction or a val split.")
    open_keys = [key for key in RECOMPUTED if settings.is_open(key)]
    settings.put(Origin.DERIVED, _model(settings, data, device))
    if earlier:
        keep_preprocessing(settings, Origin.EARLIER_RUN, earlier)
        settings.put(Origin.EARLIER_RUN, _kept_from(earlier, settings))
    for origin, rule in RULES:
        settings.put(origin, rule(settings, data, device))

    # List under `derived` what a later run from this config should choose again.
    listed = {key for key in open_keys if settings.origin(key) is Origin.DERIVED and (key != MIN_SIZE or data.tile)}
    listed |= {key for key in open_keys if earlier and key in earlier.derived and key != MIN_SIZE}
    listed |= {key for key in settings.previous if key in open_keys or key not in settings}
    default_flips = [key for key in FLIPS if key not in settings]
    correct(settings, data, earlier)
    listed |= {key for key in default_flips if key in settings}
    config = settings.config()
    final = set_values(config.model_dump(mode="json")).items()
    return config.model_copy(update={"derived": {k: v for k, v in final if {k, k.rpartition(".")[0]} & listed}})


def _kept_from(earlier: Config, settings: Settings) -> Values:
    """Return the open keys that a run keeps once it has begun, since other hardware or a later release would differ."""
    keys = [BATCH_SIZE, PRECISION, HEAD_SLOTS, "data.val_limit", "optimizer.ema"]
    keys += [f"augment.{key}" for key, _ in earlier.augment if key != "transforms" and f"augment.{key}" not in FLIPS]
    had = set_values(earlier.model_dump(mode="json"))
    # With another model or image size the run is refused, and these might not even be valid.
    now = set_values(settings.sections("model").model.model_dump(mode="json"), "model.")
    if all(had.get(key) == now[key] for key in _SHAPING if key in now):
        keys += [CANVASES, MIN_SIZE, MAX_SIZE, ANCHOR_SIZES, ASPECT_RATIOS, *_HEAD_KEYS]
    if settings.get("optimizer.name", earlier.optimizer.name) == earlier.optimizer.name:
        keys += ["optimizer.name", "optimizer.lr", "optimizer.backbone_lr_scale"]
    return {key: had.get(key) for key in keys if settings.is_open(key)}


def needs_of(settings: Settings, device: Device) -> Needs:
    """Return what the explicit settings ask of the data. This also validates them, before any data is read."""
    trial = settings.copy()
    # The task is still unknown. A model with masks takes every key, copy-paste included.
    trial.put(Origin.DERIVED, _model_for("mask", trial, device))
    trial.put(Origin.DERIVED, _pretrained_weights(trial))
    trial.put(Origin.DERIVED, _val_limit(trial))
    config = trial.config()
    task = config.model.task if "model.name" in settings else None
    channels = None if settings.is_open("model.in_channels") else config.model.inputs.channels
    return Needs(config.data, task, channels, config.model.num_classes)


def untiled_model(settings: Settings, data: TrainingData, device: Device) -> ModelConfig:
    """Return the model with the image size that it would get for whole images."""
    trial = settings.copy()
    for rule in (_model, _pretrained_weights, choose_min_size, choose_max_size):
        trial.put(Origin.DERIVED, rule(trial, data, device))
    return trial.sections("model").model


def _val_limit(settings: Settings, *_: object) -> Values:
    return {} if "data.val_fraction" in settings or "data.val_every" in settings else {"data.val_limit": _MOST_HELD_OUT}


def _model(settings: Settings, data: TrainingData, device: Device) -> Values:
    channels = {} if data.images.channels == 3 else {"model.in_channels": data.images.channels}
    return _model_for(data.task, settings, device) | channels


def _model_for(task: Task, settings: Settings, device: Device) -> dict[str, Any]:
    """Choose a detector with a ResNet-18 on a CPU, and otherwise torchvision's ResNet-50 detector."""
    is_shaped = any(key in settings for key in ("model.backbone", "model.channels", "model.stages"))
    is_assembled = is_shaped or not (device.is_accelerator or "model.weights" in settings)
    name = settings.get("model.name", _DETECTORS[task] if is_assembled else f"{_DETECTORS[task]}_resnet50_fpn")
    if (kind := MODELS.get(str(name))) and kind.takes_backbone:
        return {"model.name": name, "model.backbone": "resnet50" if device.is_accelerator else "resnet18"}
    return {"model.name": name}


def _small_heads_on_a_cpu(settings: Settings, data: TrainingData, device: Device) -> Values:
    name = settings.get("model.name")
    if device.is_accelerator or "model.weights" in settings or not MODELS[name].takes_backbone:
        return {}
    options = family_of(name).cpu_options
    # At full width the keypoint head costs seven times as much as the mask head.
    channels = 96 if data.task == "keypoint" else None
    return set_values({"model": {"channels": channels, "options": options and options(data.object_counts[0])}})


def _pretrained_weights(settings: Settings, *_: object) -> Values:
    kind, backbone = MODELS.get(str(settings.get("model.name"))), settings.get("model.backbone")
    if "model.weights" in settings or "model.weights_backbone" in settings or (kind and kind.hub_weights):
        return {}
    if backbone is None:
        return {"model.weights": "COCO_V1"}
    return {"model.weights_backbone": f"timm/{backbone}.a1_in1k"} if backbone in RESNETS else {}


def _batch_size(settings: Settings, data: TrainingData, device: Device) -> Values:
    chips, parts = device.chips, int(settings.get("train.micro_batches", 1))
    # More images on each chip would leave a small set only a few steps in an epoch.
    sizes = (2, 4, 8) if device.is_accelerator and _has_room_for(8, settings, device) else (2, 4)
    fitting = [each for each in sizes if len(data.examples) >= _LEAST_STEPS_PER_EPOCH * each * chips]
    per_chip = max(fitting, default=1) if device.is_accelerator else 1
    return {BATCH_SIZE: round_up(max(per_chip * chips, 2), chips * parts)}


def _has_room_for(images: int, settings: Settings, device: Device) -> bool:
    """True if a generous estimate of a training step's memory fits a chip. An unfamiliar backbone is not estimated.

    For each million pixels, the TPU compiler needs 0.5 GiB for the standard Mask R-CNN in bf16, and 1.4 for its v2.
    """
    config = settings.sections("model", "data", "augment", "train")
    model = config.model
    if is_custom(model.name) or model.backbone_library != "torchvision":
        return False
    is_light = model.type.frozen_norm and model.pretrained and (model.trainable_backbone_layers or 0) <= 3
    gib = 3.0 if family_of(model.name) is detr.FAMILY else 0.7 if is_light else 1.5
    gib *= 2 if config.train.precision != "bf16" else 1
    gib *= 1 if device.is_tpu else 2  # Eager kernels keep more intermediate results than a compiled step.
    canvases = config.data.canvases or model.inputs.default_canvases()
    enlarged = max(map(math.prod, canvases)) * max(config.augment.size_factors or [1 + size_reach(model)]) ** 2
    # The heads need their memory however small the image is.
    pixels = max(enlarged, (config.augment.large_scale_jitter or 0) ** 2, 500_000)
    return images * gib * pixels / 1e6 <= _USABLE_MEMORY * device.memory_gib


def _epochs(settings: Settings, data: TrainingData, device: Device) -> Values:
    epoch_steps = steps_per_epoch(settings, data)
    epochs, least_steps, most_steps = (12, 500, 90_000) if device.is_accelerator else (6, 300, 3000)
    steps = min(max(epochs * epoch_steps, least_steps), most_steps)
    return {"train.epochs": max(round(steps / epoch_steps), 1)}


def _warm_up_and_evaluation(settings: Settings, data: TrainingData, device: Device) -> Values:
    steps, train = total_steps(settings, data), settings.sections("train").train
    return {
        "schedule.warmup_steps": min(max(steps // 20, min(steps // 5, 50)), 1000),
        "train.eval_every": 1 if train.patience else math.ceil(train.epochs / 3),
    }


def _head_slots(settings: Settings, data: TrainingData, device: Device) -> Values:
    model, positives = settings.sections("model").model, settings.most_positives
    if isinstance(model.options, RcnnOptions):
        positives = model.options.most_positives()
    if model.task == "box" or not positives:
        return {}
    objects = sum(len(training_objects(record)) for record in data.examples) / len(data.examples)
    objects *= 1 + sum(each.extra_examples for each in data.transforms)
    slots = round_up(math.ceil(_ROIS_PER_OBJECT * objects), 8)
    return {HEAD_SLOTS: slots} if 0 < slots < positives else {}


def _precision(settings: Settings, data: TrainingData, device: Device) -> Values:
    return {PRECISION: "bf16" if device.has_native_bf16 else "fp32"}


def _backbone_shape(settings: Settings, *_: object) -> Values:
    return set_values(with_backbone_shape(settings.sections("model").model).model_dump(include={"vit"}), "model.")


def _counts_and_pixel_range(settings: Settings, data: TrainingData, device: Device) -> Values:
    return {
        "model.num_classes": len(data.train.classes) + 1,
        "data.object_slots": round_up(data.object_counts[-1], 8),
        "data.pixel_range": data.images.ranges,
    }


RULES: list[tuple[Origin, Rule]] = [
    (Origin.DERIVED, _val_limit),
    (Origin.DERIVED, _small_heads_on_a_cpu),
    (Origin.DERIVED, _pretrained_weights),
    (Origin.DERIVED, choose_min_size),
    (Origin.DERIVED, choose_max_size),
    (Origin.DERIVED, _precision),
    (Origin.DERIVED, choose_preprocessing),
    (Origin.DERIVED, choose_anchors),
    (Origin.DERIVED, _batch_size),
    (Origin.DERIVED, _epochs),
    (Origin.RECIPE, choose_optimizer),
    (Origin.DERIVED, train_new_heads),
    (Origin.DERIVED, choose_learning_rate),
    (Origin.DERIVED, regularise),
    (Origin.DERIVED, _warm_up_and_evaluation),
    (Origin.RECIPE, detr_augmentation),
    (Origin.DERIVED, choose_canvases),
    (Origin.DERIVED, _head_slots),
    (Origin.DERIVED, _backbone_shape),
    (Origin.DERIVED, _counts_and_pixel_range),
]
"""No rule overrides an explicit key. One whose key is in RECOMPUTED should give a run's config.yaml the same value on
every device. Only the precision follows the hardware."""
