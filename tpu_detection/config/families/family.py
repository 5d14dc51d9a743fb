"""The records that describe a family of detectors. They import no torch, so reading a config stays quick."""

import copy
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

from pydantic import BeforeValidator, Field

from tpu_detection.config.families.limits import raised
from tpu_detection.config.nested import merged
from tpu_detection.config.section import Count, Fraction, Number, Positive, Section, Slots
from tpu_detection.core.specs import InputSpec, Task


class Options(Section):
    """A config's `model.options`: torchvision's keyword arguments. None leaves the model's own default."""

    image_mean: Annotated[tuple[Number, ...], Field(min_length=1)] | None = None
    image_std: Annotated[tuple[Positive, ...], Field(min_length=1)] | None = None

    def inputs(self, default: InputSpec, channels: int | None) -> InputSpec:
        """Return the model's `default` inputs, overridden by these options, for images with that many channels."""
        count = channels or default.channels
        mean, std = self.image_mean or _extended(default.mean, count), self.image_std or _extended(default.std, count)
        if not len(mean) == len(std) == count:
            raise ValueError(f"image_mean and image_std need {count} values each, or in_channels another number")
        return replace(default, mean=mean, std=std)

    def fixed_task(self) -> Task | None:
        """Return the task, for a model whose name does not determine it."""
        return None

    def has_one_size(self) -> bool:
        """True if min_size and max_size are the height and width of every image, whatever its aspect ratio."""
        return False

    def check_levels(self, levels: int) -> None:
        """Raise ValueError unless the options suit a pyramid of that many feature maps."""

    def reaching(self, defaults: Mapping[str, int], inputs: InputSpec, most: int, usual: int) -> dict[str, int]:
        """Return the raised limits that an image with `most` objects needs, or nothing if the current ones suffice.

        The training limits follow `usual`, the most objects in an ordinary image, so that one crowded image does not
        slow every step. That loses nothing, since training adds every object to the proposals.
        """
        limits = {key: getattr(self, key) or default for key, default in defaults.items()}
        training = {key: limits.pop(key) for key in defaults if key.endswith("_train")}
        return raised(limits, most) | raised(training, usual)


class ResizeOptions(Options):
    min_size: Count | Annotated[tuple[Count, ...], Field(min_length=1)] | None = None
    max_size: Count | None = None

    def inputs(self, default: InputSpec, channels: int | None) -> InputSpec:
        sized = replace(default, min_size=self.min_size or default.min_size, max_size=self.max_size or default.max_size)
        return super().inputs(sized, channels)


class OneStageOptions(Options):
    score_thresh: Fraction | None = None
    nms_thresh: Fraction | None = None
    detections_per_img: Slots | None = None
    topk_candidates: Slots | None = None


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class AnchorOptions(ResizeOptions):
    anchor_sizes: tuple[Annotated[tuple[Positive, ...], BeforeValidator(_as_list), Field(min_length=1)], ...] | None = (
        None
    )
    aspect_ratios: Annotated[tuple[Positive, ...], Field(min_length=1)] | None = None

    def check_levels(self, levels: int) -> None:
        if self.anchor_sizes is not None and len(self.anchor_sizes) != levels:
            raise ValueError(f"anchor_sizes needs a size, or a list of sizes, for each of the {levels} feature maps")
        if len(set(map(len, self.anchor_sizes or ()))) > 1:
            raise ValueError("anchor_sizes needs equally many sizes for each feature map, since they share one head")

    def check_iou_thresholds(self, prefix: str, background: float, foreground: float) -> None:
        """Raise ValueError if a matcher's thresholds are in the wrong order. The numbers are torchvision's defaults."""
        given = self.model_dump(exclude_none=True)
        low, high = given.get(f"{prefix}bg_iou_thresh", background), given.get(f"{prefix}fg_iou_thresh", foreground)
        if low > high:
            raise ValueError(f"{prefix}bg_iou_thresh ({low}) is above {prefix}fg_iou_thresh ({high})")


def _extended(values: tuple[float, ...], count: int) -> tuple[float, ...]:
    """Adapt per-channel values to `count` channels. A grey or extra channel gets the mean of the values."""
    if count == len(values):
        return values
    known = values if count > len(values) else ()
    return known + (round(statistics.fmean(values), 6),) * (count - len(known))


class OptimizerRecipe(TypedDict, total=False):
    """The keys of a config's `optimizer` section that a model's published recipe sets."""

    name: Literal["sgd", "adamw"]
    lr: float
    weight_decay: float
    norm_weight_decay: float
    bias_weight_decay: float
    backbone_lr_scale: float
    clip_norm: float
    ema: float


@dataclass(frozen=True)
class ModelType:
    """Describes one value of a config's `model.name`.

    backbone: the torchvision classifier that it is built on. With `takes_backbone`, the config names one.
    levels: the number of feature maps that its heads read.
    backbone_stages, trainable_stages: the backbone's stages, and how many of the last ones are fine-tuned by default.
    frozen_norm: whether a pretrained backbone's batch norm is frozen.
    weights_without_eps: the weights that came from Detectron, which had folded epsilon into the variance.
    optimizer: the settings of the model's own recipe, which `train` uses as defaults.
    hub_weights: what `--model` starts from, where torchvision has no weights.
    limits: the default of each option that limits how many objects it finds in an image.
    size_of: the model that this is a published size of, and `layers` the `options.architecture` that makes it so.
    training: the keys of `options.architecture` whose values in transformers are not those of the model's authors.
    """

    task: Task
    options: type[Options]
    backbone: str | None = None
    takes_backbone: bool = False
    inputs: InputSpec = field(default_factory=InputSpec)
    levels: int = 5
    backbone_stages: int = 5
    trainable_stages: int = 3
    frozen_norm: bool = True
    weights_without_eps: str | None = None
    channel_multiple: int = 1
    optimizer: OptimizerRecipe = field(default_factory=OptimizerRecipe)
    hub_weights: str | None = None
    limits: Mapping[str, int] = field(default_factory=dict)
    size_of: str | None = None
    layers: Mapping[str, Any] = field(default_factory=dict)
    training: Mapping[str, Any] = field(default_factory=dict)

    def read_options(self, given: Any) -> Options:
        """Validate a config's `model.options`. A published size fills in its architecture."""
        options = self.options.model_validate({} if given is None else given)
        if not self.size_of:
            return options
        own, stated = {**self.layers, **self.training}, getattr(options, "architecture", None) or {}
        if isinstance(backbone := stated.get("backbone_config"), dict) and "model_type" in backbone:
            del own["backbone_config"]  # Another kind of backbone has other keys.
        return options.model_copy(update={"architecture": merged(copy.deepcopy(own), stated)})


class LabelSpace(NamedTuple):
    num_classes: int
    """Includes the background."""
    num_keypoints: int | None = None
    class_names: Sequence[str] = ()
    """The names of labels 1, 2 and so on. Pretrained weights keep their rows for a class of the same name."""


@dataclass(frozen=True, eq=False)
class Family:
    """Describes detectors that share their code. docs/add-a-detector.md shows how to add a family.

    exports: the formats that its models can be written in.
    optimizer: the optimiser that `train` chooses.
    cpu_options: returns the `model.options` that keep a new model quick on a CPU, given the most objects in an image.
    """

    models: Mapping[str, ModelType]
    exports: Collection[str] = ("torchvision", "pt2", "onnx", "stablehlo")
    optimizer: str = "adamw"
    cpu_options: Callable[[int], dict[str, float]] | None = None
