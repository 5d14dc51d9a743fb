"""Start XLA's runtime, and say how to fix each known failure."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from tpu_detection.backend.front_end import Started
from tpu_detection.backend.xla import cpu_matmuls, private, sharding
from tpu_detection.errors import InputError
from tpu_detection.extras import install_command
from tpu_detection.machine.environment import (
    CPU_BACKEND,
    INSTALL_ADVICE,
    explaining_a_busy_tpu,
    restoring_variables,
    variable_faults,
    version_of,
)
from tpu_detection.machine.pci import count_tpu_chips

_OLDER_EMITTERS = "--xla_cpu_use_fusion_emitters=false"
"""The older emitters compile a detector for the CPU in two thirds of the time, and it runs no slower."""


def start(wanted: str) -> Started:
    """Start the runtime on the `wanted` device: tpu, or xla for the CPU backend."""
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
    try:
        with explaining_a_busy_tpu():
            # On a TPU, what importing torch_xla sets must stay: every SPMD op reads PJRT_DEVICE again.
            with _starting_on_cpu() if on_cpu and not running else nullcontext():
                import torch_xla
                from torch_xla import runtime

                runtime.global_runtime_device_count()
            chips, job = sharding.start()
            return Started(running_backend() or wanted, torch_xla.device(), chips, job)
    except ImportError as error:
        raise InputError(_import_advice(error, wanted)) from error


def running_backend() -> str | None:
    """Return "tpu" or "xla", or None if the runtime has not started. It cannot change once it has."""
    if not private.is_running():
        return None
    return "tpu" if private.runtime_devices()[0].startswith("TPU") else "xla"


@contextmanager
def _starting_on_cpu() -> Iterator[None]:
    flags = " ".join([_OLDER_EMITTERS, os.environ.get("XLA_FLAGS", ""), cpu_matmuls.FLAG])
    with restoring_variables():
        os.environ.update(CPU_BACKEND | dict(os.environ) | {"XLA_FLAGS": flags})
        yield
        cpu_matmuls.flag_is_set = True


def _require_tpu() -> None:
    if not count_tpu_chips():
        raise InputError(
            "This machine has no TPU. Use a TPU VM or a notebook with a TPU runtime, or choose the device xla to "
            "run the same graph on the CPU."
        )
    if version_of("torch_tpu") and not version_of("torch_xla"):
        raise InputError(
            "This machine has a TPU, but TorchTPU does not see it. Give this user /dev/vfio (a Docker container needs "
            "--privileged), and unset TORCH_DEVICE_BACKEND_AUTOLOAD."
        )
    if importlib.util.find_spec("libtpu") is None and "TPU_LIBRARY_PATH" not in os.environ:
        raise InputError(f"This machine has a TPU, but libtpu is missing. {INSTALL_ADVICE}")


def _import_advice(error: ImportError, extra: str) -> str:
    install = f"Run: {install_command(extra)}"
    if "libpython" in str(error):
        return (
            f"torch_xla cannot find Python's shared library ({error}). Install your Python's libpython package, or "
            "add the folder that holds it to LD_LIBRARY_PATH."
        )
    if error.name == "torch_xla" and version_of("torch_tpu"):
        return (
            "The device xla needs torch_xla, which cannot be installed beside TorchTPU. Choose the device tpu or cpu, "
            f"or make another environment for it. {install}"
        )
    if error.name == "torch_xla":
        return f"torch_xla is not installed. {install}"
    return f"torch_xla does not load beside torch {torch.__version__}; their versions must match ({error}). {install}"
