"""The settings of a run, read from YAML. docs/configuration.md explains each key."""

import difflib
import os
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import yaml
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tpu_detection.config.yaml_dialect import Dumper, Loader
from tpu_detection.core.storage import Location
from tpu_detection.errors import InputError

RESNET_DETECTORS = ("fasterrcnn", "maskrcnn", "keypointrcnn")
Task = Literal["box", "mask", "keypoint"]


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _ordered(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("give the smaller number first")
    return pair


Integer = Annotated[int, BeforeValidator(_not_a_switch)]
Number = Annotated[float, BeforeValidator(_not_a_switch)]
Count = Annotated[Integer, Field(gt=0)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Decay = Annotated[Number, Field(ge=0, lt=1)]
Side = Annotated[Count, Field(multiple_of=32)]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A pickle of an earlier release lacks the keys that came later."""
        defaults = {name: field.default for name, field in type(self).model_fields.items()}
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})


class ModelOptions(Section):
    """torchvision's keyword arguments. None leaves the model's own default."""

    min_size: Count | Annotated[tuple[Count, ...], Field(min_length=1)] | None = None
    max_size: Count | None = None
    image_mean: tuple[Number, Number, Number] | None = None
    image_std: tuple[Positive, Positive, Positive] | None = None
    rpn_pre_nms_top_n_train: Count | None = None
    rpn_pre_nms_top_n_test: Count | None = None
    rpn_post_nms_top_n_train: Count | None = None
    rpn_post_nms_top_n_test: Count | None = None
    rpn_nms_thresh: Fraction | None = None
    rpn_fg_iou_thresh: Fraction | None = None
    rpn_bg_iou_thresh: Fraction | None = None
    rpn_batch_size_per_image: Count | None = None
    rpn_positive_fraction: Fraction | None = None
    rpn_score_thresh: Fraction | None = None
    box_score_thresh: Fraction | None = None
    box_nms_thresh: Fraction | None = None
    box_detections_per_img: Count | None = None
    box_fg_iou_thresh: Fraction | None = None
    box_bg_iou_thresh: Fraction | None = None
    box_batch_size_per_image: Count | None = None
    box_positive_fraction: Fraction | None = None
    bbox_reg_weights: tuple[Positive, Positive, Positive, Positive] | None = None

    @model_validator(mode="after")
    def _check_thresholds(self) -> "ModelOptions":
        for stage, defaults in (("rpn", (0.3, 0.7)), ("box", (0.5, 0.5))):
            given = getattr(self, f"{stage}_bg_iou_thresh"), getattr(self, f"{stage}_fg_iou_thresh")
            low, high = (d if g is None else g for g, d in zip(given, defaults, strict=True))
            if low > high:
                raise ValueError(f"{stage}_bg_iou_thresh ({low}) is above {stage}_fg_iou_thresh ({high})")
        return self


class ModelConfig(Section):
    name: Literal[
        "fasterrcnn",
        "maskrcnn",
        "keypointrcnn",
        "fasterrcnn_resnet50_fpn",
        "fasterrcnn_resnet50_fpn_v2",
        "fasterrcnn_mobilenet_v3_large_fpn",
        "fasterrcnn_mobilenet_v3_large_320_fpn",
        "maskrcnn_resnet50_fpn",
        "maskrcnn_resnet50_fpn_v2",
        "keypointrcnn_resnet50_fpn",
    ]
    backbone: Literal["resnet18", "resnet34", "resnet50"] | None = None
    channels: Count | None = None
    stages: Literal[3, 4] | None = None
    weights: str | None = None
    weights_backbone: str | None = None
    trainable_backbone_layers: Annotated[Integer, Field(ge=0, le=6)] | None = None
    num_classes: Annotated[Integer, Field(ge=2)] | None = None
    options: ModelOptions = ModelOptions()

    @property
    def task(self) -> Task:
        if self.name.startswith("mask"):
            return "mask"
        return "keypoint" if self.name.startswith("keypoint") else "box"

    @model_validator(mode="after")
    def _check_combination(self) -> "ModelConfig":
        if self.name not in RESNET_DETECTORS:
            if self.backbone or self.channels or self.stages:
                raise ValueError(f"{self.name} fixes backbone, channels and stages. Use one of {RESNET_DETECTORS}")
        elif self.backbone is None:
            raise ValueError(f"{self.name} needs a backbone: resnet18, resnet34 or resnet50")
        elif self.weights:
            raise ValueError(f"there are no weights for a whole {self.name}. Use weights_backbone")
        if self.weights and self.weights_backbone:
            raise ValueError("weights already holds a backbone. Remove it or weights_backbone")
        if self.trainable_backbone_layers is not None and not (self.weights or self.weights_backbone):
            raise ValueError("a backbone without weights has to train whole. Remove trainable_backbone_layers")
        if self.trainable_backbone_layers == 6 and "mobilenet" not in self.name:
            raise ValueError("trainable_backbone_layers is at most 5 for a ResNet")
        return self


class DataConfig(Section):
    val_every: Annotated[Integer, Field(ge=2)] | None = None
    val_fraction: Annotated[Number, Field(gt=0, lt=1)] = 0.2
    split_seed: Annotated[Integer, Field(ge=0)] = 0
    canvases: Annotated[tuple[tuple[Side, Side], ...], Field(min_length=1)] | None = None
    object_slots: Count | None = None
    min_visible_keypoints: Count | None = None
    crowds_as_objects: bool = False
    skip_bad_images: bool = False
    boxes_as_masks: bool = False
    format: Literal["coco", "yolo", "voc", "labelme", "masks"] | None = None


class AugmentConfig(Section):
    horizontal_flip: Fraction = 0.5
    vertical_flip: Fraction = 0.0
    scale_jitter: Annotated[tuple[Positive, Positive], AfterValidator(_ordered)] | None = None
    large_scale_jitter: Side | None = None
    color_jitter: Fraction = 0.0

    @model_validator(mode="after")
    def _check_one_jitter(self) -> "AugmentConfig":
        if self.scale_jitter and self.large_scale_jitter:
            raise ValueError("choose one of scale_jitter and large_scale_jitter")
        return self


class TrainConfig(Section):
    batch_size: Count = 2
    micro_batches: Count = 1
    epochs: Count = 12
    max_steps: Count | None = None
    eval_every: Count = 1
    seed: Annotated[Integer, Field(ge=0, lt=2**32)] = 0
    precision: Literal["fp32", "bf16"] | None = None

    @model_validator(mode="after")
    def _check_micro_batches(self) -> "TrainConfig":
        if self.batch_size % self.micro_batches:
            raise ValueError(f"batch_size ({self.batch_size}) does not divide into {self.micro_batches} micro_batches")
        return self


class OptimizerConfig(Section):
    name: Literal["sgd", "adamw"] = "sgd"
    lr: Positive = 0.01
    momentum: Decay = 0.9
    beta2: Decay = 0.999
    weight_decay: Annotated[Number, Field(ge=0)] = 1e-4
    clip_norm: Positive | None = None
    ema: Annotated[Decay, Field(gt=0)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _lower_adamws_rate(cls, settings: Any) -> Any:
        return {"lr": 1e-4} | settings if isinstance(settings, dict) and settings.get("name") == "adamw" else settings


class CheckpointConfig(Section):
    every_minutes: Positive = 10
    keep: Count = 3


class ScheduleConfig(Section):
    warmup_steps: Annotated[Integer, Field(ge=0)] = 50
    decay: Literal["cosine", "step"] = "cosine"
    milestones: tuple[Count, ...] = ()

    @model_validator(mode="after")
    def _check_milestones(self) -> "ScheduleConfig":
        if self.milestones and self.decay != "step":
            raise ValueError("milestones need `decay: step`")
        return self


class Config(Section):
    version: Literal[1] = 1
    tpu: str | None = None
    model: ModelConfig
    data: DataConfig = DataConfig()
    augment: AugmentConfig = AugmentConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()

    def updated(self, **sections: Any) -> "Config":
        """A checked copy with some keys replaced, at any depth: `config.updated(train={"epochs": 3})`.

        Another optimiser gets its own default rate, unless one is given with it.
        """
        settings = self.model_dump()
        optimizer = sections.get("optimizer")
        if isinstance(optimizer, Mapping) and optimizer.get("name", self.optimizer.name) != self.optimizer.name:
            del settings["optimizer"]["lr"]
        return parse_config(_merged(settings, sections), "The settings")

    def differences(self, other: "Config") -> dict[str, tuple[Any, Any]]:
        """Each key that differs, such as `train.seed`, with its value here and in `other`."""
        values = {key: (attrgetter(key)(self), attrgetter(key)(other)) for key in KEYS}
        return {key: pair for key, pair in values.items() if pair[0] != pair[1] and not isinstance(pair[0], Section)}

    def to_yaml(self) -> str:
        settings = self.model_dump(mode="json", exclude_none=True)
        return yaml.dump(settings, Dumper=Dumper, sort_keys=False, allow_unicode=True)


def _merged(settings: Any, changes: Any) -> Any:
    if not (isinstance(settings, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**settings, **{key: _merged(settings.get(key), value) for key, value in changes.items()}}


def shipped_configs() -> dict[str, Path]:
    """An installed package holds them, and a checkout has them beside it."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*/*.yaml"))}


def load_config(path: str | os.PathLike[str]) -> Config:
    """Read and check a YAML config, given by its path, its URL or the name of one that ships with the package.

    Every fault is reported at once.
    """
    source, shipped = Location.of(path), shipped_configs()
    if (name := source.text.removesuffix(".yaml")) in shipped and not source.path.is_file():
        source = Location.of(shipped[name])
    try:
        content = source.read()
    except FileNotFoundError as error:
        raise InputError(
            f"Cannot read the config {path}: there is no such file. Give a file, or one of: {', '.join(shipped)}."
        ) from error
    try:
        settings = yaml.load(content, Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    return parse_config(settings, str(path))


def parse_config(settings: Any, source: str) -> Config:
    if not isinstance(settings, dict):
        raise InputError(f"{source} should hold sections such as `model:`. See docs/configuration.md.")
    try:
        # A section whose keys are all commented out reads as null.
        return Config.model_validate({k: v for k, v in settings.items() if v is not None or k not in _SECTIONS})
    except pydantic.ValidationError as error:
        faults = dict.fromkeys(f"\n  {_describe(fault)}" for fault in error.errors())
        raise InputError(f"{source} cannot be used:{''.join(faults)}") from None


def _keys(section: type[Section], prefix: str = "") -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + name)
        if isinstance(field.default, Section) or field.annotation is ModelConfig:
            keys += _keys(field.annotation, f"{prefix}{name}.")  # type: ignore[arg-type]
    return keys


KEYS = _keys(Config)
_OTHER_NAMES = {"learning_rate": "lr", "accumulation_steps": "micro_batches", "gradient_accumulation": "micro_batches"}
"""What other trainers call a key, for the hint."""
_SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}


def _describe(fault: Mapping[str, Any]) -> str:
    path = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        name = _OTHER_NAMES.get(fault["loc"][-1], fault["loc"][-1])
        elsewhere = [key for key in KEYS if key.rpartition(".")[2] == name]
        close = elsewhere or difflib.get_close_matches(path, KEYS, n=1, cutoff=0.75)
        return f"{path}: unknown key. " + (f"Did you mean {close[0]}?" if close else "See docs/configuration.md.")
    key = max((key for key in KEYS if f"{path}.".startswith(f"{key}.")), key=len, default=path)
    found = f" (found {fault['input']!r})" if isinstance(fault["input"], str | int | float) else ""
    return f"{key}: {fault['msg'].removeprefix('Value error, ')}{found}."
