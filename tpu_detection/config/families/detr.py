"""The options and the model types of DETR and its successors."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import JsonValue

from tpu_detection.config.families.detr_sizes import with_sizes
from tpu_detection.config.families.family import Family, ModelType, OptimizerRecipe, ResizeOptions
from tpu_detection.config.families.limits import detections_for
from tpu_detection.config.section import Fraction, Slots
from tpu_detection.core.canvas import round_up
from tpu_detection.core.specs import InputSpec

Resize = Literal["fit", "stretch", "square"]
"""`fit` is torchvision's rule. `stretch` ignores the aspect ratio. `square` keeps it, and pads to a square."""


class DetrOptions(ResizeOptions):
    usual_resize: ClassVar[Resize] = "fit"
    usual_queries: ClassVar[int] = 100
    resize: Resize | None = None
    score_thresh: Fraction | None = None
    detections_per_img: Slots | None = None
    architecture: dict[str, JsonValue] | None = None
    """The arguments of transformers' config class, kept with the run so that loading it needs no download."""

    @property
    def resize_rule(self) -> Resize:
        return self.resize or self.usual_resize

    def has_one_size(self) -> bool:
        return self.resize_rule != "fit"

    def inputs(self, default: InputSpec, channels: int | None) -> InputSpec:
        spec = super().inputs(default, channels)
        if not self.has_one_size():
            return spec
        if len(spec.min_sizes) > 1:
            raise ValueError(f"with `resize: {self.resize_rule}` all images get one size. Give one min_size")
        multiple = self.multiple()
        height = (self.min_size and spec.min_sizes[0]) or self.max_size or round_up(default.min_sizes[0], multiple)
        width = self.max_size or height
        if self.resize_rule == "square" and height != width:
            raise ValueError(f"with `resize: square` min_size ({height}) and max_size ({width}) must be equal")
        if odd := [side for side in (height, width) if side % multiple]:
            raise ValueError(
                f"this model needs an image size that is a multiple of {multiple}, such as "
                f"{round_up(odd[0], multiple)} (found {odd[0]})"
            )
        fixed_size = (height, width) if self.resize_rule == "stretch" else None
        return replace(spec, min_size=height, max_size=width, fixed_size=fixed_size, multiple=self.canvas_multiple())

    def reaching(self, defaults: Mapping[str, int], inputs: InputSpec, most: int, usual: int) -> dict[str, int]:
        queries, limits = self.queries(), {}
        if queries < most:
            cells = sum((inputs.min_sizes[-1] // stride) * (inputs.max_size // stride) for stride in self.strides())
            room = detections_for(most)
            queries = limits["architecture.num_queries"] = max(min(room, cells or room), most)
        if (self.detections_per_img or most) < most:
            limits["detections_per_img"] = min(detections_for(most), queries)
        return limits

    def queries(self) -> int:
        """Return the number of queries. transformers refuses a non-integer later, when the model is built."""
        given = (self.architecture or {}).get("num_queries")
        return given if isinstance(given, int) else self.usual_queries

    def strides(self) -> list[int]:
        """Return the strides of the feature maps from whose cells the model picks its queries, if it does."""
        return []

    def multiple(self) -> int:
        """Return the number that an image's sides must be a multiple of. DETR masks its padding, so any do."""
        return 1

    def canvas_multiple(self) -> int:
        return 32


class RtDetrOptions(DetrOptions):
    usual_resize = "stretch"
    usual_queries = 300
    resize: Literal["stretch", "square"] | None = None
    training_queries: Slots | None = None
    """The number of queries in a training step. A step with more object slots than that uses all queries."""

    def reaching(self, defaults: Mapping[str, int], inputs: InputSpec, most: int, usual: int) -> dict[str, int]:
        limits = super().reaching(defaults, inputs, most, usual)
        if queries := limits.get("architecture.num_queries"):
            own = self.training_queries or self.queries()
            limits["training_queries"] = min(own if own >= round_up(usual, 8) else detections_for(usual), queries)
        return limits

    def strides(self) -> list[int]:
        given = (self.architecture or {}).get("feat_strides")
        return (
            [each for each in given if isinstance(each, int) and each > 0] if isinstance(given, list) else [8, 16, 32]
        )

    def multiple(self) -> int:
        return 32


class RfDetrOptions(DetrOptions):
    usual_resize = "stretch"
    usual_queries = 300
    resize: Literal["stretch"] | None = None

    def inputs(self, default: InputSpec, channels: int | None) -> InputSpec:
        spec = super().inputs(default, channels)
        if spec.min_size != spec.max_size:
            raise ValueError("RF-DETR takes square images. Give one side as the image size")
        return spec

    def strides(self) -> list[int]:
        return [self._patch_and_windows()[0]]

    def multiple(self) -> int:
        return math.prod(self._patch_and_windows())

    def _patch_and_windows(self) -> tuple[int, int]:
        backbone = (self.architecture or {}).get("backbone_config")
        given = backbone if isinstance(backbone, dict) else {}
        patch, windows = given.get("patch_size", 14), given.get("num_windows", 4)
        if not (isinstance(patch, int) and isinstance(windows, int) and min(patch, windows) > 0):
            raise ValueError("architecture.backbone_config: patch_size and num_windows must be whole numbers above 0")
        return patch, windows

    canvas_multiple = multiple


_UNNORMALISED = InputSpec(640, 640, (640, 640), mean=(0, 0, 0), std=(1, 1, 1))
_ADAMW = OptimizerRecipe(name="adamw", lr=1e-4, weight_decay=1e-4, backbone_lr_scale=0.1, clip_norm=0.1)
_AVERAGED = _ADAMW | {"norm_weight_decay": 0.0, "ema": 0.9999}

_MODELS = {
    "detr": ModelType(
        "box",
        DetrOptions,
        optimizer=_ADAMW,
        training={"auxiliary_loss": True},
        hub_weights="hf://facebook/detr-resnet-50",
    ),
    "rt_detr_v2": ModelType(
        "box",
        RtDetrOptions,
        inputs=_UNNORMALISED,
        trainable_stages=5,
        optimizer=_AVERAGED | {"backbone_lr_scale": 1.0},
        hub_weights="hf://PekingU/rtdetr_v2_r18vd",
    ),
    "d_fine": ModelType(
        "box",
        RtDetrOptions,
        inputs=_UNNORMALISED,
        trainable_stages=5,
        optimizer=_AVERAGED | {"lr": 2e-4, "backbone_lr_scale": 0.5},
        hub_weights="hf://ustc-community/dfine-small-coco",
    ),
    "rf_detr": ModelType(
        "box",
        RfDetrOptions,
        inputs=InputSpec(560, 560, (560, 560), multiple=56),
        backbone_stages=1,
        trainable_stages=1,
        optimizer=_ADAMW | {"backbone_lr_scale": 1.5, "ema": 0.993},
        training={"dropout": 0.0},
        hub_weights="hf://Roboflow/rf-detr-small",
    ),
}
"""The names without a size. A stored run's unset keys are read from these, so a new key belongs to the sizes."""

FAMILY = Family(with_sizes(_MODELS), exports=("transformers", "pt2", "onnx", "stablehlo"))
