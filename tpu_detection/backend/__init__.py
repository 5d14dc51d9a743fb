"""The little that ops and the list wrapper need to know about XLA. torch_xla is imported on first use."""

from collections.abc import Sequence

import torch
from torch import Tensor


def is_xla(device: torch.device) -> bool:
    return device.type == "xla"


def host_of(device: torch.device) -> torch.device:
    """Where work with data-dependent shapes runs: on the device itself, unless that would recompile."""
    return torch.device("cpu") if is_xla(device) else device


def mark_step(device: torch.device) -> None:
    """Run what XLA has traced so far, so that the next trace starts from data."""
    if is_xla(device):
        import torch_xla

        torch_xla.sync()


def fetch(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Bring tensors to their host. On XLA that runs the pending graph once, and keeps all that it computed."""
    mark_step(tensors[0].device)
    return [tensor.to(host_of(tensor.device)) for tensor in tensors]


def computed_once(tensor: Tensor) -> Tensor:
    """Keep XLA from fusing the ops behind `tensor` into its reader, which would repeat them for every tile."""
    if is_xla(tensor.device):
        import torch_xla

        tensor = tensor.clone()
        torch_xla._XLAC._xla_optimization_barrier_([tensor])
    return tensor


def constant(value: float, like: Tensor) -> Tensor:
    """A scalar of `like`'s type and device. XLA compares with a Python number in 64 bits, which a TPU emulates."""
    return like.new_full((), value)
