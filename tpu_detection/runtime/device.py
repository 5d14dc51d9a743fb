"""Choose and start the device, with a cure for each known way that fails."""

import ctypes
import importlib.util
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tpu_detection.backend import is_xla, sharded_among
from tpu_detection.errors import InputError
from tpu_detection.runtime import sharding
from tpu_detection.runtime.environment import variable_faults
from tpu_detection.runtime.hosts import ONE_HOST, Hosts
from tpu_detection.runtime.pci import count_tpu_chips
from tpu_detection.runtime.program import tensors_in

# M_TRIM_THRESHOLD, M_MMAP_MAX and M_ARENA_MAX of malloc.h: never shrink the heap, and serve every thread from it.
_MALLOC_OPTIONS = {-1: -1, -4: 0, -8: 1}


@dataclass(frozen=True)
class Device:
    name: str
    """tpu, xla (XLA's CPU backend, unless PJRT_DEVICE names another), cpu or cuda."""
    precision: str
    torch: torch.device
    chips: int = 1
    """On all hosts together. Each gets an equal part of every batch."""
    hosts: Hosts = ONE_HOST

    def at_precision(self, precision: str) -> "Device":
        if is_xla(self.torch):
            _set_product_precision(precision)
        return replace(self, precision=precision)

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
    precision = precision or ("bf16" if name == "tpu" else "fp32")
    if name not in ("tpu", "xla", "cpu", "cuda"):
        raise InputError(f"There is no device {name!r}. Choose tpu, xla, cpu or cuda.")
    if precision not in ("fp32", "bf16"):
        raise InputError(f"There is no precision {precision!r}. Choose fp32 or bf16.")
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("PyTorch finds no CUDA GPU. Check the driver with nvidia-smi, or choose the device cpu.")
    return _open_xla(name, precision) if name in ("tpu", "xla") else Device(name, precision, torch.device(name))


def open_tracing_device(precision: str) -> Device:
    """Tracing needs no chip, and must not claim one that a run may be using, unless this process has it already."""
    xla = sys.modules.get("torch_xla")
    if xla is None or not xla._XLAC._xla_runtime_is_initialized():
        os.environ["PJRT_DEVICE"] = "CPU"
    return open_device("xla", precision)


def _open_xla(name: str, precision: str) -> Device:
    if name == "tpu":
        _require_tpu()
    if faults := list(variable_faults(on_tpu=name == "tpu")):
        raise InputError("\n".join(faults))
    if os.environ.setdefault("PJRT_DEVICE", "TPU" if name == "tpu" else "CPU") == "CPU":
        # Without chips to set up, libtpu has no reason to query the cloud's metadata server.
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
        keep_freed_memory()
    try:
        import torch_xla
    except ImportError as error:
        raise InputError(_import_advice(error, extra=name)) from error

    _set_product_precision(precision)
    try:
        chips, hosts = sharding.start()
        return Device(name, precision, torch_xla.device(), chips, hosts)
    except RuntimeError as error:
        if "permission denied" in str(error).lower():
            raise InputError(
                f"This user may not open the TPU ({str(error).splitlines()[0]}). Give it access to /dev/accel* or "
                "/dev/vfio/*. A Docker container needs --privileged."
            ) from error
        if "busy" not in str(error).lower():
            raise
        raise InputError(
            "Another process holds the TPU, and only one can. Stop it (`sudo lsof /dev/accel* /dev/vfio/*` lists "
            "it); in a notebook, restart the kernel that used the TPU."
        ) from error


def keep_freed_memory() -> None:
    """XLA's CPU backend allocates all of a step's scratch memory anew each step, and glibc would unmap it each time.

    In a virtual machine, faulting those pages back in can take as long as the step.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def _set_product_precision(precision: str) -> None:
    """By default a TPU rounds the operands of an fp32 product to bf16. The setting is read at lowering."""
    import torch_xla

    # The public setter logs a warning about benchmarking on every call.
    torch_xla._XLAC._xla_set_mat_mul_precision("highest" if precision == "fp32" else "default")


def _require_tpu() -> None:
    if not count_tpu_chips():
        raise InputError(
            "This machine has no TPU. Use a TPU VM or a notebook with a TPU runtime, or choose the device xla to "
            "run the same graph on the CPU."
        )
    if importlib.util.find_spec("libtpu") is None and "TPU_LIBRARY_PATH" not in os.environ:
        raise InputError('This machine has a TPU, but libtpu is missing. In the checkout, run: pip install ".[tpu]"')


def _import_advice(error: ImportError, extra: str) -> str:
    install = f'In the checkout, run: pip install ".[{extra}]"'
    if "libpython" in str(error):
        return (
            f"torch_xla cannot find Python's shared library ({error}). Install your Python's libpython package, or "
            "add the folder that holds it to LD_LIBRARY_PATH."
        )
    if error.name == "torch_xla":
        return f"torch_xla is not installed. {install}"
    return f"torch_xla does not load beside torch {torch.__version__}; their versions must match ({error}). {install}"
