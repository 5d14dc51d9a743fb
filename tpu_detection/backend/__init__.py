"""What ops and models need to know about the device. torch_xla is imported on first use."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from tpu_detection.backend.xla import private

STATIC_DEVICE_TYPES = {"xla", "tpu"}
"""torch_xla's and TorchTPU's. Only the first has a graph builder; the other gets plain ATen."""
_shard_counts = [1]


def is_xla(device: torch.device) -> bool:
    """Whether torch_xla runs the device, with its lazy tensors, graph builder and quirks."""
    return device.type == "xla"


def is_static(device: torch.device) -> bool:
    """Whether the device compiles for fixed shapes, and wants kernels shaped for a TPU."""
    return device.type in STATIC_DEVICE_TYPES


def host_of(device: torch.device) -> torch.device:
    """Where work with data-dependent shapes runs: on the device itself, unless that would recompile."""
    return torch.device("cpu") if is_static(device) else device


def mark_step(device: torch.device) -> None:
    """Run what XLA has traced so far, so that the next trace starts from data."""
    if is_xla(device):
        import torch_xla

        torch_xla.sync()


def fetch(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Bring tensors to their host. On XLA that runs the pending graph once, and keeps all that it computed."""
    mark_step(tensors[0].device)
    return [tensor.to(host_of(tensor.device)) for tensor in tensors]


@contextmanager
def sharded_among(chips: int) -> Iterator[None]:
    """Tell the ops that the batch being traced is split by rows among that many chips."""
    _shard_counts.append(chips)
    try:
        yield
    finally:
        _shard_counts.pop()


def rows_per_chip(batch: int) -> int:
    return max(batch // _shard_counts[-1], 1)


def is_static_bf16(device: torch.device) -> bool:
    """Whether autocast to bf16 is on, on a device that wants a TPU's kernels."""
    kind = device.type
    return is_static(device) and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.bfloat16


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Entering it needlessly would leave a subgraph in an exported program."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


def computed_once(tensor: Tensor) -> Tensor:
    """Keep XLA from fusing the ops behind `tensor` into its reader, which would repeat them for every tile."""
    return computed_together(tensor)[0]


def computed_together(*tensors: Tensor) -> Sequence[Tensor]:
    """XLA finishes all of these before it reads any of the results."""
    if not is_xla(tensors[0].device):
        return tensors
    copies = [tensor.clone() for tensor in tensors]
    private.optimization_barrier(copies)
    return copies


def constant(value: float, like: Tensor) -> Tensor:
    """A scalar of `like`'s type and device. XLA compares with a Python number in 64 bits, which a TPU emulates."""
    return like.new_full((), value)
