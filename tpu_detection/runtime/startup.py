"""Start XLA's runtime, with a cure for each known way that fails."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from tpu_detection.backend import cpu_products
from tpu_detection.backend.autograd import allow_backward
from tpu_detection.backend.xla import private
from tpu_detection.errors import InputError
from tpu_detection.runtime import program_cache, sharding
from tpu_detection.runtime.environment import CPU_BACKEND, restoring_variables, variable_faults
from tpu_detection.runtime.hosts import Hosts
from tpu_detection.runtime.pci import count_tpu_chips

_OLDER_EMITTERS = "--xla_cpu_use_fusion_emitters=false"
"""They compile a detector for the CPU in two thirds of the time, and it runs no slower."""


def start_xla(wanted: str) -> tuple[str, torch.device, int, Hosts]:
    """wanted: tpu, or xla. Returns which of them runs, its device, and the slice's chips and hosts."""
    running = running_backend()
    if wanted == "tpu":
        _require_tpu()
        if running == "xla":
            raise InputError(
                "XLA already runs on the CPU in this process, and cannot move to the TPU. Restart the process (in a "
                "notebook, the kernel) with PJRT_DEVICE unset, and do not use the device xla before the TPU."
            )
    if faults := list(variable_faults(on_tpu=wanted == "tpu" and not running)):
        raise InputError("\n".join(faults))
    on_cpu = wanted == "xla" and os.environ.get("PJRT_DEVICE", "CPU") == "CPU"
    with _explaining_faults(wanted):
        # On a TPU, what importing torch_xla sets must stay: it reads PJRT_DEVICE again in every SPMD op.
        with _starting_on_cpu() if on_cpu and not running else nullcontext():
            import torch_xla
            from torch_xla import runtime

            runtime.global_runtime_device_count()
        name = running_backend() or wanted
        chips, hosts = sharding.start()
        device = torch_xla.device()
    if name == "tpu":
        program_cache.start()
    allow_backward(device)
    return name, device, chips, hosts


def running_backend() -> str | None:
    """tpu or xla, or None while the runtime has not started. It cannot change afterwards."""
    if not private.is_running():
        return None
    return "tpu" if private.runtime_devices()[0].startswith("TPU") else "xla"


@contextmanager
def _starting_on_cpu() -> Iterator[None]:
    flags = " ".join([_OLDER_EMITTERS, os.environ.get("XLA_FLAGS", ""), cpu_products.FLAG])
    with restoring_variables():
        os.environ.update(CPU_BACKEND | dict(os.environ) | {"XLA_FLAGS": flags})
        yield
        cpu_products.is_cured = True


@contextmanager
def _explaining_faults(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise InputError(_import_advice(error, extra)) from error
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
