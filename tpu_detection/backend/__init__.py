"""What ops, models and the runtime need to know about a device. A front end's library is imported on first use."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from tpu_detection.backend.front_end import EAGER, FrontEnd
from tpu_detection.backend.torchtpu.front_end import TORCH_TPU
from tpu_detection.backend.xla.front_end import TORCH_XLA
from tpu_detection.machine.pci import count_tpu_chips

_FRONT_ENDS: dict[str, FrontEnd] = {"xla": TORCH_XLA, "tpu": TORCH_TPU}
"""The front ends that compile, by the type of their torch device."""
STATIC_DEVICE_TYPES = set(_FRONT_ENDS)
_shard_counts = [1]


def front_end_of(device: torch.device) -> FrontEnd:
    return _FRONT_ENDS.get(device.type, EAGER)


def front_end_named(name: str) -> FrontEnd:
    """Return the front end for tpu, xla, cpu or cuda. A TPU goes to TorchTPU if that reports a chip."""
    if name == "tpu" and TORCH_TPU.chips():
        return TORCH_TPU
    return TORCH_XLA if name in ("tpu", "xla") else EAGER


def imported_front_ends() -> list[FrontEnd]:
    """Return the compiling front ends whose library this process has imported."""
    return [each for name, each in (("torch_xla", TORCH_XLA), ("torch_tpu", TORCH_TPU)) if sys.modules.get(name)]


def dispatch_keys() -> list[str]:
    """Return the dispatch keys for an op's TPU kernel. PrivateUse1 may belong to another vendor's device."""
    return ["XLA", "AutogradXLA", *(["PrivateUse1", "AutogradPrivateUse1"] if TORCH_TPU.chips() else [])]


def has_tpu() -> bool:
    return bool(TORCH_TPU.chips() or count_tpu_chips())


def is_static(device: torch.device) -> bool:
    """True if the device compiles for fixed shapes, and so needs the kernels that are written for a TPU."""
    return device.type in STATIC_DEVICE_TYPES


@contextmanager
def static_on_cpu() -> Iterator[None]:
    """Give the CPU the kernels that are written for a TPU."""
    added = {"cpu"} - STATIC_DEVICE_TYPES
    STATIC_DEVICE_TYPES.update(added)
    try:
        yield
    finally:
        STATIC_DEVICE_TYPES.difference_update(added)


def runs_eagerly(device: torch.device) -> bool:
    """True if ops run one by one on a CPU or GPU and nothing records them, so that shapes may follow the data."""
    is_recorded = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return device.type in ("cpu", "cuda") and not (is_static(device) or is_recorded)


def host_of(device: torch.device) -> torch.device:
    """Return the device for work with data-dependent shapes: `device` itself, or the CPU if it would recompile."""
    return torch.device("cpu") if is_static(device) else device


def mark_step(device: torch.device) -> None:
    """Run what has been traced so far, so that the next trace starts from data."""
    front_end_of(device).mark_step()


def fetch(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Bring tensors to their host. On torch_xla that runs the pending graph once, and keeps all that it computed."""
    mark_step(tensors[0].device)
    return [tensor.to(host_of(tensor.device)) for tensor in tensors]


@contextmanager
def sharded_among(chips: int) -> Iterator[None]:
    """Tell the ops that the compiler splits the batch being traced by rows among that many chips."""
    _shard_counts.append(chips)
    try:
        yield
    finally:
        _shard_counts.pop()


def rows_per_chip(batch: int) -> int:
    return max(batch // _shard_counts[-1], 1)


def is_static_bf16(device: torch.device) -> bool:
    """True if the device is static and autocast to bf16 is on."""
    kind = device.type
    return is_static(device) and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.bfloat16


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Turn autocast off, but only if it is on: a needless context would leave a subgraph in an exported program."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


def computed_once(tensor: Tensor) -> Tensor:
    """Keep XLA from fusing the ops behind `tensor` into its reader, which would repeat them for every tile."""
    return front_end_of(tensor.device).computed_together(tensor)[0]


def constant(value: float, like: Tensor) -> Tensor:
    """Return `value` as a scalar tensor of `like`'s type and device, as in `scores > constant(0.5, scores)`.

    Compare with it in place of a Python number, with which XLA compares in 64 bits, which a TPU emulates.
    """
    return like.new_full((), value)
