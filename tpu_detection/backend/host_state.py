"""Snapshot the host state that a step can read, and that a replayed program would therefore freeze."""

import pickle
import random
from collections.abc import Hashable
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_SET_BY_THE_STEP = frozenset(["training", "_parameters", "_buffers"])
"""These attributes are ignored: a step sets its own mode, and its weights are arguments of the program."""
_DEPTH = 3


def random_states() -> dict[str, bytes]:
    """Return the state of each global random generator, by its name."""
    return {
        "torch's generator on the CPU": torch.get_rng_state().numpy().tobytes(),
        "Python's random": pickle.dumps(random.getstate()),
        "numpy.random": pickle.dumps(np.random.get_state()),
    }


def attributes(model: nn.Module | None) -> dict[tuple[str, str], Hashable]:
    """Return a snapshot of the plain attributes of a model's modules, such as thresholds, counters and hooks."""
    return {
        (prefix, name): _frozen(value, _DEPTH)
        for prefix, module in (model.named_modules() if model is not None else ())
        for name, value in vars(module).items()
        if name not in _SET_BY_THE_STEP and (not isinstance(value, dict | set) or value)
    }


def first_change(before: dict[Any, Any], after: dict[Any, Any]) -> Any:
    return next((key for key in after | before if before.get(key) != after.get(key)), None)


def _frozen(value: Any, depth: int) -> Hashable:
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float | np.generic):
        return repr(value)  # NaN would differ from itself.
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if depth and isinstance(value, list | tuple):
        return tuple(_frozen(each, depth - 1) for each in value)
    if depth and isinstance(value, dict):
        return tuple((key, _frozen(each, depth - 1)) for key, each in value.items())
    if depth and hasattr(value, "__dict__") and not isinstance(value, nn.Module | type | FunctionType | MethodType):
        return _frozen(vars(value), depth - 1)
    return id(value)
