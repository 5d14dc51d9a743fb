"""The little that ops and the list wrapper need to know about XLA. torch_xla is imported on first use."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

_shard_counts = [1]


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


def is_bf16_on_xla(device: torch.device) -> bool:
    return is_xla(device) and torch.is_autocast_enabled("xla") and torch.get_autocast_dtype("xla") == torch.bfloat16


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
    import torch_xla

    copies = [tensor.clone() for tensor in tensors]
    torch_xla._XLAC._xla_optimization_barrier_(copies)
    return copies


def constant(value: float, like: Tensor) -> Tensor:
    """A scalar of `like`'s type and device. XLA compares with a Python number in 64 bits, which a TPU emulates."""
    return like.new_full((), value)
