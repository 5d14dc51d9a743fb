"""The sections of a config, other than `model`. docs/configuration.md explains each key."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tpu_detection.config.section import (
    Count,
    Decay,
    Fraction,
    Integer,
    NotNegative,
    Number,
    OffIsZero,
    Positive,
    Section,
    Slots,
    ordered,
)
from tpu_detection.core.tiling import LEAST_TILE
from tpu_detection.wording import counted

MOST_BATCH, MOST_EPOCHS, MOST_SIDE = 65_536, 1_000_000, 16_384


def _as_pairs(value: Any) -> Any:
    return [value] if isinstance(value, list | tuple) and value and not isinstance(value[0], list | tuple) else value


def _for_both_kinds(value: Any) -> Any:
    return value if isinstance(value, dict) else {"integer": value, "float": value}


def _listed_names(value: Any) -> Any:
    if isinstance(value, str | int | float | dict):
        raise ValueError("give a list of names, such as [cat, dog] or [cat]")
    return value


def _spanning(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] >= pair[1]:
        raise ValueError("give the value of black, then a larger one of white")
    return pair


def _off_or_usable(tile: int) -> int:
    if tile and tile < LEAST_TILE:
        raise ValueError(f"give a side of {LEAST_TILE} pixels or more, or 0 for whole images")
    return tile


_Names = Annotated[tuple[Annotated[str, BeforeValidator(str)], ...], Field(min_length=1)]
_Range = Annotated[tuple[Number, Number], AfterValidator(_spanning)]
PixelRanges = Annotated[
    dict[Literal["integer", "float"], Annotated[tuple[_Range, ...], BeforeValidator(_as_pairs), Field(min_length=1)]],
    BeforeValidator(_for_both_kinds),
]


class DataConfig(Section):
    val_every: Annotated[Integer, Field(ge=2)] | None = None
    val_fraction: Annotated[Number, Field(gt=0, lt=1)] = 0.2
    val_limit: Count | None = None
    split_seed: Annotated[Integer, Field(ge=0)] = 0
    canvases: Annotated[tuple[tuple[Count, Count], ...], Field(min_length=1)] | None = None
    object_slots: Slots | None = None
    min_visible_keypoints: Count | None = None
    crowds_as_objects: bool = False
    skip_bad_images: bool = False
    boxes_as_masks: bool = False
    format: Literal["coco", "yolo", "voc", "labelme", "masks", "csv", "huggingface"] | None = None
    workers: Annotated[Integer, Field(ge=0, le=256)] | None = None
    classes: Annotated[_Names, BeforeValidator(_listed_names)] | None = None
    tile: Annotated[Integer, OffIsZero, AfterValidator(_off_or_usable)] | None = None
    pixel_range: PixelRanges | None = None
    columns: dict[str, str] | None = None
    allow_losses: bool = False
    yolo_rows: Literal["polygons", "tracked", "tracked-polygons"] | None = None
    mask_values: Literal["objects", "classes"] | None = None
    encoding: Annotated[str, BeforeValidator(str)] | None = None


_Chance = Annotated[Fraction, OffIsZero]
_OffIsNone = BeforeValidator(lambda value: None if value is False else value)
_OffIsEmpty = BeforeValidator(lambda value: () if value is False else value)


class AugmentConfig(Section):
    horizontal_flip: _Chance = 0.5
    vertical_flip: _Chance = 0.0
    scale_jitter: Annotated[Annotated[tuple[Positive, Positive], AfterValidator(ordered)] | None, _OffIsNone] = None
    large_scale_jitter: Annotated[Count | None, _OffIsNone] = None
    color_jitter: _Chance = 0.0
    zoom_out: _Chance = 0.0
    iou_crop: Annotated[bool | Fraction, Field(union_mode="left_to_right")] = False
    random_crop: _Chance = 0.0
    mosaic: _Chance = 0.0
    copy_paste: _Chance = 0.0
    rotation: Annotated[Number, Field(ge=0, le=180), OffIsZero] = 0.0
    shift: Annotated[Number, Field(ge=0, le=0.5), OffIsZero] = 0.0
    size_factors: Annotated[tuple[Annotated[Positive, Field(le=4)], ...], _OffIsEmpty] = ()
    plain_epochs: Annotated[Integer, Field(ge=0), OffIsZero] = 0
    transforms: tuple[str, ...] | None = None
    """`train` records here the transforms that were passed to it in Python."""

    @model_validator(mode="after")
    def _check_one_jitter(self) -> "AugmentConfig":
        if self.large_scale_jitter and (self.scale_jitter or self.size_factors):
            other = "scale_jitter" if self.scale_jitter else "size_factors"
            raise ValueError(f"choose one of {other} and large_scale_jitter")
        return self

    @property
    def mixes(self) -> bool:
        """True if an image may get objects from others."""
        return bool(self.mosaic or self.copy_paste)

    @property
    def follows_torchvision(self) -> bool:
        """True if only the keys of torchvision's recipes are set. Stored runs need these to give the same pixels."""
        moves = self.mixes or self.rotation or self.shift or self.random_crop or 0 < self.iou_crop < 1
        return not (moves or self.size_factors or self.plain_epochs)

    def plain(self) -> "AugmentConfig":
        """Return the settings of the last `plain_epochs`."""
        return AugmentConfig(horizontal_flip=self.horizontal_flip, vertical_flip=self.vertical_flip)

    def in_words(self) -> str:
        """Describe what is switched on, as in "flips, scale 0.5-1.5, mosaic 50%; plain for the last 2 epochs"."""
        flips = "flips both ways" if self.horizontal_flip and self.vertical_flip else "flips"
        parts = {
            "your transforms": self.transforms,
            flips: self.horizontal_flip or self.vertical_flip,
            "scale {:g}-{:g}".format(*self.scale_jitter or (1, 1)): self.scale_jitter,
            "large-scale jitter": self.large_scale_jitter,
            "zoom-out": self.zoom_out,
            "crops": self.iou_crop or self.random_crop,
            f"mosaic {self.mosaic:.0%}": self.mosaic,
            f"copy-paste {self.copy_paste:.0%}": self.copy_paste,
            f"rotation to {self.rotation:g} degrees": self.rotation,
            f"shifts to {self.shift:.0%}": self.shift,
            "colour": self.color_jitter,
            "several sizes": len(set(self.size_factors)) > 1,
        }
        words = ", ".join(name for name, is_on in parts.items() if is_on) or "none"
        has_end = self.plain_epochs and self.model_copy(update={"plain_epochs": 0, "transforms": None}) != self.plain()
        return f"{words}; plain for the last {counted(self.plain_epochs, 'epoch')}" if has_end else words


class TrainConfig(Section):
    batch_size: Annotated[Count, Field(le=MOST_BATCH)] = 2
    micro_batches: Count = 1
    epochs: Annotated[Count, Field(le=MOST_EPOCHS)] = 12
    max_steps: Count | None = None
    eval_every: Count = 1
    patience: Count | None = None
    seed: Annotated[Integer, Field(ge=0, lt=2**32)] = 0
    precision: Literal["fp32", "bf16"] | None = None
    head_slots: Annotated[Integer, Field(ge=0), OffIsZero] | None = None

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
    weight_decay: NotNegative = 1e-4
    norm_weight_decay: NotNegative | None = None
    bias_weight_decay: NotNegative | None = None
    backbone_lr_scale: Positive = 1.0
    clip_norm: Annotated[NotNegative, OffIsZero] | None = None
    ema: Annotated[Decay, OffIsZero] | None = None

    @model_validator(mode="before")
    @classmethod
    def _lower_adamws_learning_rate(cls, settings: Any) -> Any:
        return {"lr": 1e-4} | settings if isinstance(settings, dict) and settings.get("name") == "adamw" else settings


def recipe_for(recipe: Mapping[str, Any], name: str | None) -> Mapping[str, Any]:
    """Return a model's `optimizer` recipe, or nothing if `name` is another optimiser, which it would not suit."""
    return recipe if name in (None, recipe.get("name")) else {}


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
