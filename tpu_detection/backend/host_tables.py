"""Tables that depend only on shapes and settings, such as anchors, which the host makes and sends to the device."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_tables: dict[str, np.ndarray] = {}


def made_on_host(device: torch.device, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Call `function(*arguments)` on the CPU, and return its tensor on `device`. It must depend on nothing else.

    Under torch.compile the result becomes a constant, since TorchTPU cannot run a graph that holds a CPU tensor.
    """
    if torch.compiler.is_dynamo_compiling():
        return _table(_kept(function, *arguments), device)
    with torch.inference_mode(False):
        return function(*arguments).to(device)


@torch.compiler.assume_constant_result
def _kept(function: Callable[..., Tensor], *arguments: Any) -> str:
    """Store the table and return its key. torch.compile fails on a function that returns two constant tensors."""
    values = function(*arguments).numpy(force=True)
    key = f"{values.dtype} {values.shape} {hashlib.sha256(values.tobytes()).hexdigest()}"
    _tables[key] = values.copy()
    return key


@torch.compiler.allow_in_graph
def _table(key: str, device: torch.device) -> Tensor:
    return torch.tensor(_tables[key], device=device)
