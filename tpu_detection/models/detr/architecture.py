"""Convert a transformers config to plain data and back. Only keys that describe layers pass, so none names code."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers

from tpu_detection.errors import InputError
from tpu_detection.extras import install_command
from tpu_detection.models.detr.stock_classes import auto_class, model_type_of

_BACKBONES = ("resnet", "rt_detr_resnet", "hgnet_v2", "rf_detr_dinov2", "timm_backbone")
_ONLY_VALUES = {
    "position_embedding_type": "sine",
    "decoder_method": "default",
    "learn_initial_query": False,
    "use_focal_loss": True,
    "eval_idx": -1,
    "layer_scale": 1,
    "tie_word_embeddings": True,
}
"""The settings that support only one value here."""


def describe(config: Any) -> dict[str, Any]:
    """Return the config as plain data. Defaults are included, since another release may have different ones."""
    values = {key: getattr(config, key, None) for key in _keys(type(config))}
    if backbone := values.get("backbone_config"):
        values["backbone_config"] = {"model_type": backbone.model_type} | describe(backbone)
    return dict(json.loads(json.dumps({key: value for key, value in values.items() if value is not None})))


def stock_config(name: str, architecture: Mapping[str, Any], classes: Sequence[str], channels: int = 3) -> Any:
    """Return the transformers config for `architecture`. Keys that it leaves out get transformers' defaults."""
    if (name := model_type_of(name)) not in transformers.CONFIG_MAPPING:
        raise InputError(f"transformers {transformers.__version__} has no {name}. Run: pip install -U transformers")
    values = dict(architecture)
    for key, value in _ONLY_VALUES.items():
        if values.get(key, value) != value:
            raise InputError(f"A {name} with {key}={values[key]!r} is not supported. Use one with {key}={value!r}.")
    given = values.pop("backbone_config", {})
    default = describe(transformers.CONFIG_MAPPING[name]())["backbone_config"]
    if not isinstance(given, Mapping) or (kind := given.get("model_type", default["model_type"])) not in _BACKBONES:
        found = given.get("model_type") if isinstance(given, Mapping) else given
        raise InputError(f"A {name} on the backbone {found!r} is not supported. Use one of: {', '.join(_BACKBONES)}.")
    backbone = {**(default if kind == default["model_type"] else {}), **given, "num_channels": channels}
    if not re.fullmatch(r"[\w.-]*", str(backbone.get("backbone", ""))):
        raise InputError(f"The backbone {backbone['backbone']!r} is not supported. Use the name of one of timm's.")
    backbone.pop("model_type", None)
    labels = {"id2label": dict(enumerate(classes)), "label2id": {each: row for row, each in enumerate(classes)}}
    return _config(name, values, backbone_config=_config(kind, backbone), **labels)


def stock_model(name: str, config: Any) -> Any:
    try:
        return auto_class(name).from_config(config, dtype=torch.float32)
    except ImportError as error:
        raise InputError(f"This model's backbone needs timm. Run: {install_command('transformers')}") from error
    except Exception as error:  # Settings that do not go together raise many types.
        raise InputError(f"transformers cannot build this {config.model_type}: {error}. Check its settings.") from error


def _config(kind: str, values: Mapping[str, Any], **others: Any) -> Any:
    cls = transformers.CONFIG_MAPPING[kind]
    if unknown := sorted(values.keys() - set(_keys(cls))):
        raise InputError(f"model.options.architecture: {cls.__name__} has no setting {unknown[0]!r}. Remove it.")
    try:
        return cls(**values, **others)
    except Exception as error:  # Its validators have error classes of their own.
        raise InputError(f"model.options.architecture does not suit {cls.__name__}: {error}") from error


def _keys(cls: Any) -> list[str]:
    """Return a config class's own keys. The keys of the base class are left out, as they can name Hub kernels."""
    shared = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)} | {"_out_features"}
    keys = [field.name.removeprefix("_") for field in dataclasses.fields(cls) if field.name not in shared]
    if hasattr(cls, "out_indices") and "out_indices" not in keys:  # It is no field of ResNet's.
        keys.append("out_indices")
    return keys
