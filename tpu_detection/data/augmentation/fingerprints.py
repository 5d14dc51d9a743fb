"""Identify a user's transforms by their code and attributes, so that a rerun notices when they have changed."""

import dataclasses
import hashlib
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from tpu_detection.data.augmentation.transform import Transform
from tpu_detection.errors import InputError


def fingerprints(transforms: Sequence[Transform]) -> list[str]:
    """Return the value of `augment.transforms`: each class's name with a digest, since attributes may be secret."""
    names = []
    for each in transforms:
        own = [vars(kind) for kind in type(each).__mro__ if issubclass(kind, Transform) and kind is not Transform]
        members = [{k: v for k, v in part.items() if k == "__call__" or not re.match("__|_abc_", k)} for part in own]
        names.append(f"{type(each).__name__}-{hashlib.sha256(_text([members, each]).encode()).hexdigest()[:8]}")
    return names


def check_passed(listed: Sequence[str] | None, transforms: Sequence[Transform]) -> None:
    """Refuse a config that lists transforms which were not passed, as an earlier run's config.yaml may."""
    if listed and not transforms:
        raise InputError(
            f"augment.transforms lists {', '.join(listed)}, which a config cannot supply. Pass them to train() as "
            "`transforms`, or train without them with --set augment.transforms=null."
        )


def _text(value: Any, owners: tuple[int, ...] = ()) -> str:
    """Describe a value in a way that is the same in every process."""
    if id(value) in owners:  # Attributes may refer to one another in a circle.
        return ""
    owners = (*owners, id(value))
    if isinstance(value, Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return f"{value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, Mapping | set | frozenset):
        items = value.items() if isinstance(value, Mapping) else value
        return f"{{{', '.join(sorted(_text(each, owners) for each in items))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_text(each, owners) for each in value)}]"
    if inspect.isfunction(function := value.fget if isinstance(value, property) else getattr(value, "__func__", value)):
        try:
            return inspect.getsource(function)
        except OSError:  # It was typed at a prompt.
            return _text([function.__code__.co_code, function.__code__.co_consts, function.__code__.co_names])
    if dataclasses.is_dataclass(value) or type(value).__repr__ is object.__repr__:
        return type(value).__name__ + _text(getattr(value, "__dict__", {}), owners)
    return re.sub(r" at 0x\w+", "", repr(value))
