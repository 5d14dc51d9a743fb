"""The device that a command runs on, and its precision."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tpu_detection.backend import front_end_named, front_end_of, has_tpu, sharded_among
from tpu_detection.backend.front_end import FrontEnd
from tpu_detection.backend.job import Job
from tpu_detection.backend.peers import Peers, among
from tpu_detection.backend.tracing import tensors_in, with_tensors
from tpu_detection.errors import InputError
from tpu_detection.machine.pci import tpu_chips
from tpu_detection.runtime.hosts import ONE_HOST, Hosts
from tpu_detection.runtime.offline.chips import CHIPS, Chip, parse_slice

PROCESSES = "TPU_DETECTION_PROCESSES"
"""The environment variable that overrides the default of one process for each chip."""
_CPU_INFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class Device:
    name: str
    """tpu, xla (XLA's CPU backend), cpu or cuda, as the runtime reports it."""
    precision: str
    torch: torch.device
    chips: int = 1
    """The number of chips on all hosts together. Each gets an equal part of every batch."""
    hosts: Hosts = ONE_HOST
    peers: Peers | None = None
    """Set where each chip has a process of its own, and this is one of them."""
    is_delegated: bool = False
    """True if this process only directs other processes, one for each chip. `torch` is then the CPU."""
    described: Chip | None = None
    """The kind of chip, if this stands for a slice elsewhere, which can be planned for but runs nothing."""

    @property
    def front_end(self) -> FrontEnd:
        return front_end_of(self.torch)

    @property
    def is_tpu(self) -> bool:
        return self.name == "tpu"

    @property
    def is_accelerator(self) -> bool:
        """True if steps run off the host, and so leave its cores free."""
        return self.name in ("tpu", "cuda")

    @property
    def has_native_bf16(self) -> bool:
        """True if the hardware multiplies in bf16. Elsewhere it is emulated, which is slower than fp32."""
        if self.name == "cuda":
            return torch.cuda.is_available() and torch.cuda.get_device_capability(self._gpu)[0] >= 8
        return self.is_tpu or (self.name == "cpu" and _cpu_has_bf16())

    @property
    def memory_gib(self) -> float:
        """Return the memory of one TPU chip or GPU. A TPU of an unknown generation counts as the smallest."""
        if self.name == "cuda":
            return torch.cuda.get_device_properties(self._gpu).total_memory / 2**30 if torch.cuda.is_available() else 0
        known = [self.described] if self.described else [CHIPS[name] for name in tpu_chips() if name in CHIPS]
        return min(chip.hbm_gib for chip in known or CHIPS.values())

    @property
    def _gpu(self) -> int:
        return self.torch.index or 0

    def at_precision(self, precision: str) -> "Device":
        return replace(self, precision=precision)

    def for_detecting(self, stated: str | None) -> "Device":
        """Return the device at the precision that the user stated, or else at the one that `evaluate` takes here."""
        return self.at_precision(stated or _default_precision(self.name))

    def matmul_precision(self) -> AbstractContextManager[object]:
        """Return a context in which, at fp32, a TPU does not round the operands of matmuls to bf16."""
        return self.front_end.precision(exact=self.precision == "fp32")

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Set up autocast and the split of the batch among the chips, for a forward pass."""
        autocast = torch.autocast(self.torch.type, torch.bfloat16, self.precision == "bf16")
        with autocast, sharded_among(1 if self.peers else self.chips), among(self.peers):
            yield

    @contextmanager
    def reproducible(self) -> Iterator[None]:
        """Use deterministic algorithms on the CPU, whose threads otherwise sum an index's gradient in any order."""
        if self.torch.type != "cpu" or torch.are_deterministic_algorithms_enabled():
            yield
            return
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(False)

    def upload(self, batch: Any) -> Any:
        """Move a pytree of tensors, which hold this host's rows of a batch, to the device."""
        return with_tensors(batch, self.front_end.upload(tensors_in(batch), self.torch))

    def download(self, batch: Any) -> Any:
        """Return this host's rows of a pytree of tensors, on the CPU."""
        return pytree.tree_map_only(Tensor, self.front_end.download, batch)

    def seed(self, seed: int) -> None:
        self.front_end.seed(seed)

    def wait(self) -> None:
        """Block until the device has finished what it was given."""
        self.front_end.wait()


def open_device(
    name: str | None = None, precision: str | None = None, *, every_chip_for: Literal["train", "infer"] | None = None
) -> Device:
    """Start the device's runtime and return the device.

    name: by default a TPU, else a GPU, else the CPU. precision: by default bf16 on a TPU and fp32 elsewhere.
    every_chip_for: if using all chips takes several processes, claim none, and return a device that `is_delegated`.
    """
    name = name or ("tpu" if has_tpu() else "cuda" if torch.cuda.is_available() else "cpu")
    if name not in ("tpu", "xla", "cpu", "cuda"):
        raise InputError(f"There is no device {name!r}. Choose tpu, xla, cpu or cuda.")
    _check_precision(precision)
    front_end, job = front_end_named(name), Job.current()
    if every_chip_for and job is None:
        count = front_end.processes(name, _processes_asked_for(), training=every_chip_for == "train")
        if count > 1:
            return Device(name, precision or _default_precision(name), torch.device("cpu"), count, is_delegated=True)
    name, device, chips, job, peers = front_end.start(name, job)
    hosts = Hosts.connect(job.address, job.index, job.count) if job else ONE_HOST
    return Device(name, precision or _default_precision(name), device, chips, hosts, peers)


def described_slice(name: str, precision: str | None = None) -> Device:
    """Return the device that opening a slice such as v6e-8 would give, on any machine. No runtime is started."""
    _check_precision(precision)
    chip, chips = parse_slice(name)
    return Device("tpu", precision or _default_precision("tpu"), torch.device("cpu"), chips, described=chip)


def _check_precision(precision: str | None) -> None:
    if precision not in (None, "fp32", "bf16"):
        raise InputError(f"There is no precision {precision!r}. Choose fp32 or bf16.")


def _cpu_has_bf16() -> bool:
    """True if the CPU has AVX512-BF16 or AMX, and oneDNN, which runs torch's kernels, is allowed to use them."""
    if not re.search("ALL|DEFAULT|BF16|FP16|AMX|AVX10", os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()):
        return False
    return _CPU_INFO.is_file() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(_CPU_INFO.read_text().split())


def _default_precision(name: str) -> str:
    return "bf16" if name == "tpu" else "fp32"


def _processes_asked_for() -> int | None:
    text = os.environ.get(PROCESSES, "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise InputError(f"{PROCESSES} is {text!r}. Set it to a whole number of 1 or more, or unset it.")
    return int(text) if text else None
