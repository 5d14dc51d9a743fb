"""The device that a command runs on, and its precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tpu_detection.backend import is_xla, sharded_among
from tpu_detection.backend.xla import private
from tpu_detection.errors import InputError
from tpu_detection.runtime import sharding
from tpu_detection.runtime.hosts import ONE_HOST, Hosts
from tpu_detection.runtime.pci import count_tpu_chips
from tpu_detection.runtime.program import tensors_in
from tpu_detection.runtime.startup import start_xla


@dataclass(frozen=True)
class Device:
    name: str
    """tpu, xla (XLA's CPU backend), cpu or cuda, as the runtime reports it."""
    precision: str
    torch: torch.device
    chips: int = 1
    """On all hosts together. Each gets an equal part of every batch."""
    hosts: Hosts = ONE_HOST

    def at_precision(self, precision: str) -> "Device":
        return replace(self, precision=precision)

    @contextmanager
    def products(self) -> Iterator[None]:
        """In fp32, keep a TPU from rounding the operands of products to bf16. XLA reads this when it compiles."""
        if not is_xla(self.torch):
            yield
            return

        # The public setter logs a warning about benchmarking on every call.
        earlier = private.matmul_precision()
        private.set_matmul_precision("highest" if self.precision == "fp32" else "default")
        try:
            yield
        finally:
            private.set_matmul_precision(earlier)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """The context of a forward pass."""
        with torch.autocast(self.torch.type, torch.bfloat16, self.precision == "bf16"), sharded_among(self.chips):
            yield

    @contextmanager
    def reproducible(self) -> Iterator[None]:
        """On the CPU, PyTorch's threads otherwise add up an index's gradient in any order."""
        if self.name != "cpu" or torch.are_deterministic_algorithms_enabled():
            yield
            return
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(False)

    def upload(self, batch: Any) -> Any:
        """batch: a nest of tensors with this host's rows."""
        if not (is_xla(self.torch) and sharding.is_sharding()):
            return pytree.tree_map_only(Tensor, lambda tensor: tensor.to(self.torch), batch)
        uploaded = iter(sharding.scatter_rows(tensors_in(batch), self.torch))
        return pytree.tree_map_only(Tensor, lambda _: next(uploaded), batch)

    def download(self, batch: Any) -> Any:
        """This host's rows of a nest of tensors."""
        is_sharded = is_xla(self.torch) and sharding.is_sharding()
        return pytree.tree_map_only(Tensor, sharding.own_rows if is_sharded else Tensor.cpu, batch)

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)
        if is_xla(self.torch):
            import torch_xla

            torch_xla.manual_seed(seed)

    def wait(self) -> None:
        """Block until the device has finished what it was given."""
        if is_xla(self.torch):
            from torch_xla.core import xla_model

            xla_model.wait_device_ops()
        elif self.torch.type == "cuda":
            torch.cuda.synchronize()


def open_device(name: str | None = None, precision: str | None = None) -> Device:
    """name: None takes a TPU, else a GPU, else the CPU. precision: None means bf16 on a TPU and fp32 elsewhere."""
    name = name or ("tpu" if count_tpu_chips() else "cuda" if torch.cuda.is_available() else "cpu")
    if name not in ("tpu", "xla", "cpu", "cuda"):
        raise InputError(f"There is no device {name!r}. Choose tpu, xla, cpu or cuda.")
    if precision not in (None, "fp32", "bf16"):
        raise InputError(f"There is no precision {precision!r}. Choose fp32 or bf16.")
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("PyTorch finds no CUDA GPU. Check the driver with nvidia-smi, or choose the device cpu.")
    if name in ("cpu", "cuda"):
        return Device(name, precision or "fp32", torch.device(name))
    name, device, chips, hosts = start_xla(name)
    return Device(name, precision or ("bf16" if name == "tpu" else "fp32"), device, chips, hosts)
