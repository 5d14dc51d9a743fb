"""The `model` section of a config."""

import re
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Annotated, Any, Literal

from pydantic import Field, SerializeAsAny, ValidationInfo, field_validator, model_validator

from tpu_detection.config.families import custom
from tpu_detection.config.families.family import ModelType, Options
from tpu_detection.config.families.registry import MODELS, names_near
from tpu_detection.config.section import Count, Integer, Number, Positive, Section
from tpu_detection.core.specs import InputSpec, Resampling, Task
from tpu_detection.credentials import without_secrets

RESNETS = ("resnet18", "resnet34", "resnet50")
_TIMM, _HUB = "timm/", "hf://"
RANDOM, IMAGENET = "random", "imagenet"
_WEIGHTS_NAME = re.compile(r"(\w+_Weights\.)?[A-Z][A-Z0-9_]*")
_LOCAL_PATH = re.compile(r"(?:.*::)?(?:file|local)://|[/\\]|[A-Za-z]:[/\\]|\.\.[/\\]|~\w")


def is_weights_place(weights: object) -> bool:
    """True if a value of `model.weights` is a path or a URL, and not a name of torchvision's such as COCO_V1."""
    return isinstance(weights, str) and not _WEIGHTS_NAME.fullmatch(weights)


def _shareable(place: str) -> str:
    """Shorten a path that reveals this machine's folders to its last name, as in .../best."""
    if place.startswith(_HUB + "/"):
        return _HUB + _shareable(place.removeprefix(_HUB))
    return f".../{PureWindowsPath(place).name}" if _LOCAL_PATH.match(place) else place


class VitShape(Section):
    """The sizes of a transformers ViT, kept with the run so that loading it needs no download."""

    model_type: Literal["vit", "dinov2", "dinov2_with_registers"]
    hidden_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    patch_size: Count
    image_size: Count
    layer_norm_eps: Positive
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu", "silu"]
    qkv_bias: bool
    intermediate_size: Count | None = None
    mlp_ratio: Count | None = None
    use_swiglu_ffn: bool | None = None
    num_register_tokens: Integer | None = None


class ModelConfig(Section):
    name: Literal[tuple(MODELS)]  # type: ignore[valid-type]
    backbone: str | None = None
    channels: Annotated[Count, Field(le=4096)] | None = None
    stages: Literal[3, 4] | None = None
    in_channels: Annotated[Count, Field(le=4096)] | None = None
    vit: VitShape | None = None
    backbone_mean: Annotated[tuple[Number, ...], Field(min_length=1)] | None = None
    backbone_std: Annotated[tuple[Positive, ...], Field(min_length=1)] | None = None
    resampling: Resampling | None = None
    weights: str | None = None
    weights_backbone: str | None = None
    base_weights: str | None = None
    trainable_backbone_layers: Annotated[Integer, Field(ge=0, le=6)] | None = None
    num_classes: Annotated[Integer, Field(ge=2, le=100_001)] | None = None
    options: SerializeAsAny[Options] = Field(default=None, validate_default=True)

    @property
    def type(self) -> ModelType:
        return MODELS[self.name]

    @property
    def task(self) -> Task:
        return self.options.fixed_task() or self.type.task

    @property
    def inputs(self) -> InputSpec:
        """Return the input spec of the model that these settings build."""
        usual = self.type.inputs
        own = replace(usual, mean=self.backbone_mean or usual.mean, std=self.backbone_std or usual.std)
        own = replace(own, resampling=self.resampling or usual.resampling)
        return self.options.inputs(own, self.in_channels or usual.channels)

    @property
    def usual_resampling(self) -> Resampling:
        """Return what the processor of this kind of model does by default. `train` records it as `resampling`."""
        antialiases = self.type.hub_weights and not self.name.startswith("rf_detr")
        return Resampling(antialias=True, rounding="transformers") if antialiases else Resampling()

    @property
    def backbone_library(self) -> Literal["torchvision", "timm", "transformers"]:
        named = self.backbone or ""
        return "timm" if named.startswith(_TIMM) else "transformers" if named.startswith(_HUB) else "torchvision"

    @property
    def backbone_name(self) -> str:
        """Return the backbone's name without its library's prefix."""
        return (self.backbone or self.type.backbone or "").removeprefix(_TIMM).removeprefix(_HUB)

    @property
    def weights_place(self) -> str | None:
        return self.weights if is_weights_place(self.weights) else None

    @property
    def pretrained(self) -> str | None:
        """Return the public weights that the model descends from. They decide which of its layers are frozen."""
        if self.weights_place:
            return self.base_weights
        own = None if self.backbone_library == "torchvision" else self.backbone  # It comes with weights.
        return None if self.weights_backbone == RANDOM else self.weights or self.weights_backbone or own

    @property
    def has_new_heads(self) -> bool:
        """True if everything above a chosen backbone starts from random weights."""
        return self.type.takes_backbone and not self.weights

    @property
    def named_weights(self) -> str | None:
        """Return `pretrained` if it names torchvision's weights for the whole detector, and otherwise None."""
        name = self.base_weights if self.weights_place else self.weights
        return None if name == IMAGENET else name

    def without_secrets(self) -> "ModelConfig":
        return self.model_copy(update={"weights": self.weights and without_secrets(self.weights)})

    def shareable(self) -> "ModelConfig":
        """Return a copy without secrets or local paths. It builds the same layers, but may miss the initial weights."""
        public = self.without_secrets()
        places = {key: getattr(public, key) for key in ("backbone", "weights", "weights_backbone")}
        return public.model_copy(update={key: _shareable(place) for key, place in places.items() if place})

    @field_validator("name", mode="before")
    @classmethod
    def _refuse_an_unknown_name(cls, given: Any) -> Any:
        if str(given) not in MODELS:
            raise ValueError(f"there is no such model. Use {names_near(str(given))}, or another in docs/models.md")
        return given

    @field_validator("weights_backbone")
    @classmethod
    def _refuse_a_url(cls, given: str | None) -> str | None:
        if given and "://" in given:
            raise ValueError("a backbone's weights are not read from a URL. Download the file, and give its path")
        return given

    @field_validator("options", mode="plain")
    @classmethod
    def _read_options(cls, given: Any, info: ValidationInfo) -> Options:
        if "name" not in info.data:  # The wrong name is reported instead.
            return Options()
        return MODELS[info.data["name"]].read_options(given)

    @model_validator(mode="after")
    def _check_backbone(self) -> "ModelConfig":
        choices = f"{', '.join(RESNETS)}, {_TIMM}NAME or {_HUB}OWNER/NAME"
        if not self.type.takes_backbone:
            if self.backbone or self.channels or self.stages:
                open_ones = tuple(name for name, each in MODELS.items() if each.takes_backbone)
                raise ValueError(f"{self.name} fixes backbone, channels and stages. Use one of {open_ones}")
        elif self.backbone is None:
            raise ValueError(f"{self.name} needs a backbone: {choices}")
        elif self.backbone not in RESNETS and not re.fullmatch(rf"{_TIMM}[\w.-]+|{_HUB}[\w./-]+", self.backbone):
            raise ValueError(f"there is no backbone {self.backbone!r}. Use {choices}")
        elif self.named_weights:
            raise ValueError(f"there are no weights for a whole {self.name}. Use weights_backbone")
        if self.stages and self.backbone_library != "torchvision":
            raise ValueError(f"stages shortens a ResNet, and {self.backbone} is used whole. Remove it")
        if self.vit and self.backbone_library != "transformers":
            raise ValueError(f"vit describes a backbone {_HUB}OWNER/NAME. Remove it")
        if (self.channels or 256) % self.type.channel_multiple:
            raise ValueError(f"channels must be a multiple of {self.type.channel_multiple} for {self.name}")
        if len(self.backbone_mean or ()) != len(self.backbone_std or ()):
            raise ValueError("backbone_mean and backbone_std need equally many values. Remove both")
        self.options.check_levels(self.type.levels + (self.stages or 4) - 4)
        self.options.inputs(self.type.inputs, self.in_channels)
        return self

    @model_validator(mode="after")
    def _check_weights(self) -> "ModelConfig":
        if self.type.hub_weights and (self.weights_backbone or self.named_weights):
            raise ValueError(f"{self.name} starts from a whole model. Set only weights, as in {self.type.hub_weights}")
        if self.resampling and not (self.type.hub_weights or self.name == custom.NAME):
            raise ValueError(f"{self.name} resizes its images as torchvision does. Remove resampling")
        if self.weights and self.weights_backbone:
            raise ValueError("weights already holds a backbone. Remove it or weights_backbone")
        if self.trainable_backbone_layers is not None and not (self.pretrained or self.weights):
            raise ValueError("a backbone without weights has to train whole. Remove trainable_backbone_layers")
        if (self.trainable_backbone_layers or 0) > self.type.backbone_stages:
            raise ValueError(f"trainable_backbone_layers is at most {self.type.backbone_stages} for this backbone")
        return self
