"""Detect the known mistakes in a TPU machine's setup, and say how to fix each. Nothing heavy is imported."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata

from tpu_detection.errors import InputError
from tpu_detection.extras import install_command
from tpu_detection.machine.pci import tpu_chips

PACKAGES = ("tpu-detection", "torch", "torchvision", "torch_tpu", "torch_xla", "libtpu", "jax", "numpy", "pillow")
VARIABLES = (
    "PJRT_DEVICE",
    "CPU_NUM_DEVICES",
    "TPU_ACCELERATOR_TYPE",
    "TPU_LIBRARY_PATH",
    "TPU_SKIP_MDS_QUERY",
    "TPU_VISIBLE_CHIPS",
    "TPU_WORKER_HOSTNAMES",
    "TPU_DETECTION_PROCESSES",
    "TORCH_TPU_TOPOLOGY",
    "LIBTPU_INIT_ARGS",
    "XLA_FLAGS",
    "XLA_USE_BF16",
    "XLA_DOWNCAST_BF16",
)
CPU_BACKEND = {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v5litepod-4"}
"""Without chips to set up, libtpu has no reason to query the cloud's metadata server."""
LIBTPU_FOR = {"2.8": "0.0.17", "2.9": "0.0.21"}
"""The libtpu that each release of torch_xla was built for."""
INSTALL_ADVICE = f"Run: {install_command('torchtpu')}, or for a v4 or Python 3.10: {install_command('tpu')}"
_TORCHVISION_LEAD = 15
"""torch 2.9 goes with torchvision 0.24."""


@contextmanager
def restoring_variables() -> Iterator[None]:
    """Restore the environment variables afterwards, since libraries set some as they start."""
    earlier = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - earlier.keys():
            del os.environ[name]
        os.environ.update(earlier)


@contextmanager
def explaining_a_busy_tpu() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "permission denied" in str(error).lower():
            raise InputError(
                f"This user may not open the TPU ({str(error).splitlines()[0]}). Give it access to /dev/accel* or "
                "/dev/vfio/*. A Docker container needs --privileged."
            ) from error
        if "busy" not in str(error).lower():
            raise
        raise InputError(
            "Another process holds the TPU, which serves only one. Stop it (`sudo lsof /dev/accel* /dev/vfio/*` lists "
            "it); in a notebook, restart the kernel that used the TPU."
        ) from error


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def version_faults(has_chips: bool) -> Iterator[str]:
    torch, vision, xla = (_release(version_of(name), 2) for name in ("torch", "torchvision", "torch_xla"))
    if torch and torch.startswith("2.") and vision != (wanted := f"0.{int(torch[2:]) + _TORCHVISION_LEAD}"):
        yield f'torchvision {vision} does not match torch {torch}. Run: pip install "torchvision=={wanted}.*"'
    if xla and xla != torch:
        yield f'torch_xla {xla} does not match torch {torch}. Run: pip install "torch=={xla}.*" torchvision'
    if not has_chips:
        return
    if version_of("torch_tpu") and not xla:
        yield from _torchtpu_faults()
    elif xla is None:
        is_supported = platform.machine() == "x86_64" and sys.version_info < (3, 14)
        python = "" if is_supported else " They need x86-64 and Python 3.10 to 3.13."
        yield f"This machine has a TPU, but neither TorchTPU nor torch_xla.{python} {INSTALL_ADVICE}"
    elif xla in LIBTPU_FOR and "TPU_LIBRARY_PATH" not in os.environ:
        found = _release(version_of("libtpu"), 3)
        if found != LIBTPU_FOR[xla]:
            yield (
                f"torch_xla {xla} needs libtpu {LIBTPU_FOR[xla]}, and this machine has {found or 'none'}. "
                f'Run: pip install "libtpu=={LIBTPU_FOR[xla]}.*"'
            )


def _torchtpu_faults() -> Iterator[str]:
    if {"v3", "v4"} & set(tpu_chips()):
        yield f"TorchTPU needs a v5e or newer. For this chip, run in a new environment: {install_command('tpu')}"
    for package in ("jax", *(() if "TPU_LIBRARY_PATH" in os.environ else ("libtpu",))):
        if version_of(package) is None:
            yield f"TorchTPU needs {package} here. Run: {install_command('torchtpu')}"


def variable_faults(on_tpu: bool) -> Iterator[str]:
    for name in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16"):
        if _is_on(name):
            yield f"{name} rounds box coordinates and weights to bf16. Unset it, and use --precision bf16."
    if on_tpu and os.environ.get("PJRT_DEVICE", "TPU") != "TPU":
        yield f"PJRT_DEVICE={os.environ['PJRT_DEVICE']} keeps XLA off the TPU. Unset it."
    if on_tpu and _is_on("TPU_SKIP_MDS_QUERY") and "TPU_ACCELERATOR_TYPE" not in os.environ:
        yield "TPU_SKIP_MDS_QUERY hides the chips' type from torch_xla. Unset it, or set TPU_ACCELERATOR_TYPE."


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").lower() not in ("", "0", "false")


def _release(version: str | None, parts: int) -> str | None:
    return version and ".".join(version.partition("+")[0].split(".")[:parts])
