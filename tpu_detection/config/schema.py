"""A whole config, and the messages for its faults."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import pydantic
import yaml
from pydantic import JsonValue, model_validator

from tpu_detection.config.families.detr import DetrOptions
from tpu_detection.config.families.family import Options
from tpu_detection.config.families.registry import MODELS
from tpu_detection.config.model import ModelConfig
from tpu_detection.config.nested import flattened, merged
from tpu_detection.config.section import Section
from tpu_detection.config.sections import (
    MOST_SIDE,
    AugmentConfig,
    CheckpointConfig,
    DataConfig,
    OptimizerConfig,
    ScheduleConfig,
    TrainConfig,
    recipe_for,
)
from tpu_detection.core.canvas import Size, canvases_holding
from tpu_detection.errors import InputError
from tpu_detection.storage.yaml_dialect import Dumper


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
    derived: dict[str, JsonValue] = pydantic.Field(default={})
    """The keys that `train` derived, with their values. They are recomputed unless the user has edited them."""

    @model_validator(mode="before")
    @classmethod
    def _default_to_the_models_optimizer(cls, settings: Any) -> Any:
        """Default to the model's recipe, since the section's own defaults would ruin a transformer."""
        if not (isinstance(settings, dict) and isinstance(model := settings.get("model"), dict)):
            return settings
        kind, given = MODELS.get(str(model.get("name"))), settings.get("optimizer", {})
        if not (kind and kind.optimizer and isinstance(given, dict)):
            return settings
        own = recipe_for(kind.optimizer, given.get("name"))
        return settings | {"optimizer": given | {key: own[key] for key in own if given.get(key) is None}}

    @model_validator(mode="after")
    def _check_sections_together(self) -> "Config":
        inputs, jitter = self.model.inputs, self.augment.large_scale_jitter
        for key, sides in (
            ("data.canvases", sum(self.data.canvases or (), ())),
            ("augment.large_scale_jitter", [jitter]),
        ):
            if odd := [side for side in sides if side and side % inputs.multiple]:
                raise ValueError(f"{key}: each side should be a multiple of {inputs.multiple} (found {odd[0]})")
        if (longest := max(*map(max, self.data.canvases or inputs.default_canvases()), jitter or 0)) > MOST_SIDE:
            raise ValueError(
                f"a canvas would be {longest} pixels long, and the limit is {MOST_SIDE}. Lower model.options.min_size "
                "and max_size, data.canvases or augment.large_scale_jitter. Large images are for data.tile"
            )
        if inputs.fixed_size and (jitter or set(self.data.canvases or ()) - set(inputs.default_canvases())):
            raise ValueError(
                f"this model takes only {inputs.fixed_size[0]}x{inputs.fixed_size[1]} images. Remove data.canvases "
                "and augment.large_scale_jitter"
            )
        if self.augment.size_factors and not (
            isinstance(options := self.model.options, DetrOptions) and options.has_one_size()
        ):
            raise ValueError("augment.size_factors is for a DETR with one image size. Use augment.scale_jitter instead")
        if self.augment.copy_paste and self.model.task != "mask":
            raise ValueError("augment.copy_paste needs masks, and this model has none. Use augment.mosaic instead")
        if self.augment.color_jitter and inputs.channels not in (1, 3):
            raise ValueError("augment.color_jitter needs grey or RGB images, and these are not. Remove it")
        return self

    @property
    def stated_precision(self) -> str | None:
        """Return the precision if the user chose it. One that `train` chose suits only the hardware of that run."""
        return None if self.derived.get("train.precision") == self.train.precision else self.train.precision

    @property
    def canvases_for_any_image(self) -> list[Size]:
        """Return few canvases for an export, which has a file for each, and shrinks an image that fits none.

        Canvases that `train` fitted to its data give way to a landscape and a portrait one. Those of the user stay.
        """
        defaults, own = self.model.inputs.default_canvases(), list(self.data.canvases or ())
        is_one_for_all = len(own) == 1 and all(canvases_holding(size, own) for size in defaults[:2])
        is_fitted = "data.canvases" in self.derived and not self.data.tile and not is_one_for_all
        return defaults[:2] if is_fitted or own in ([], defaults) else own

    def updated(self, **sections: Any) -> "Config":
        """Return a validated copy with some keys replaced, at any depth: `config.updated(train={"epochs": 3})`.

        Another optimiser gets its own default learning rate, unless one is given with it.
        """
        settings = self.model_dump()
        settings["model"]["options"] = self.model.options.model_dump(exclude_none=True)
        optimizer = sections.get("optimizer")
        if isinstance(optimizer, Mapping) and optimizer.get("name", self.optimizer.name) != self.optimizer.name:
            del settings["optimizer"]["lr"]
        return parse_config(merged(settings, sections), "The settings")

    def without_secrets(self) -> "Config":
        """Return the config as a run stores it, without the tokens of URLs."""
        return self.model_copy(update={"model": self.model.without_secrets()})

    def shareable(self) -> "Config":
        """Return the config as checkpoints and exports store it, without secrets or this machine's paths."""
        return self.model_copy(update={"model": self.model.shareable()})

    def differences(self, other: "Config") -> dict[str, tuple[Any, Any]]:
        """Return each key that differs, such as `train.seed`, with its value here and in `other`."""
        own, others = (dict(flattened(each.model_dump(exclude={"derived"}))) for each in (self, other))
        return {key: (own.get(key), others.get(key)) for key in own | others if own.get(key) != others.get(key)}

    def to_yaml(self) -> str:
        settings = self.model_dump(mode="json", exclude_none=True, exclude=None if self.derived else {"derived"})
        text = yaml.dump(settings, Dumper=Dumper, sort_keys=False, allow_unicode=True)
        note = "# These values were chosen automatically. They are recomputed unless you have edited them above."
        return text.replace("\nderived:\n", f"\n{note}\nderived:\n")


def parse_config(settings: Mapping[str, Any], source: str) -> Config:
    """Validate a dict of sections. `source` is what the error message calls it."""
    try:
        # A section whose keys are all commented out reads as null.
        return Config.model_validate({k: v for k, v in settings.items() if v is not None or k not in _SECTIONS})
    except pydantic.ValidationError as error:
        raise _refusal(source, error) from None


def parse_sections(settings: Mapping[str, Any], names: Iterable[str], source: str) -> Config:
    """Validate only the named sections, each on its own. The other sections of the result are None."""
    sections: dict[str, Any] = dict.fromkeys(_SECTIONS)
    for name in names:
        kind: Any = Config.model_fields[name].annotation
        try:
            sections[name] = kind.model_validate(settings.get(name, {}))
        except pydantic.ValidationError as error:
            raise _refusal(source, error, name) from None
    return Config.model_construct(**sections)


def _refusal(source: str, error: pydantic.ValidationError, *section: str) -> InputError:
    faults = dict.fromkeys(f"\n  {_describe({**fault, 'loc': (*section, *fault['loc'])})}" for fault in error.errors())
    return InputError(f"{source} cannot be used:{''.join(faults)}")


def _keys(section: type[Section], prefix: str = "") -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + name)
        if field.annotation is Options:
            keys += [key for each in MODELS.values() for key in _keys(each.options, f"{prefix}{name}.")]
        elif isinstance(field.default, Section) or field.annotation is ModelConfig:
            keys += _keys(field.annotation, f"{prefix}{name}.")  # type: ignore[arg-type]
    return list(dict.fromkeys(keys))


KEYS = _keys(Config)
_OTHER_NAMES = {"learning_rate": "lr", "accumulation_steps": "micro_batches", "gradient_accumulation": "micro_batches"}
"""Other trainers' names for our keys, used to suggest the right one."""
_SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}


def _describe(fault: Mapping[str, Any]) -> str:
    path = ".".join(map(str, fault["loc"]))
    if not path:
        return f"{fault['msg'].removeprefix('Value error, ')}."
    if fault["type"] == "extra_forbidden" and path in KEYS:
        owners = [name for name, each in MODELS.items() if fault["loc"][-1] in each.options.model_fields]
        return f"{path}: not an option of this model, but of {owners[0]}. docs/configuration.md lists each model's."
    if fault["type"] == "extra_forbidden":
        name = _OTHER_NAMES.get(fault["loc"][-1], fault["loc"][-1])
        elsewhere = [key for key in KEYS if key.rpartition(".")[2] == name]
        close = elsewhere or difflib.get_close_matches(path, KEYS, n=1, cutoff=0.75)
        return f"{path}: unknown key. " + (f"Did you mean {close[0]}?" if close else "See docs/configuration.md.")
    key = max((key for key in KEYS if f"{path}.".startswith(f"{key}.")), key=len, default=path)
    found = f" (found {fault['input']!r})" if isinstance(fault["input"], str | int | float) else ""
    return f"{key}: {fault['msg'].removeprefix('Value error, ')}{found}."
