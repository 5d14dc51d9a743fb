"""Hand a traced program to the TPU compiler in a process of its own."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tpu_detection.errors import InputError
from tpu_detection.extras import install_command, require_extra
from tpu_detection.machine.environment import CPU_BACKEND
from tpu_detection.runtime.offline.chips import Chip
from tpu_detection.runtime.offline.costs import Cost, Exchange, costs_of, exchanges_of
from tpu_detection.runtime.offline.hlo import parse_module
from tpu_detection.runtime.offline.tracing import Traced

# libtpu wants to know what machine it is on. These answers keep it from asking the cloud's metadata server.
_ENVIRONMENT = CPU_BACKEND | {
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    # Compiling needs no chip, so it need not wait for libtpu's lock.
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_OVERFLOW = re.compile(
    r"Ran out of memory in memory space (?P<space>\w+).*"
    r"|Allocation \(size=\d+\) would exceed memory \(size=(?P<limit>\d+)\)(?:.*?\bspace=(?P<home>\w+))?.*"
)


@dataclass(frozen=True)
class Compiled:
    """The compiler's figures for one chip. `costs` is None if the program does not fit in the chip's memory."""

    memory_bytes: float
    costs: list[Cost] | None
    flops: float
    seconds: float
    exchanges: Sequence[Exchange] = ()


def require_compiler() -> None:
    require_extra("compile", "Compiling for a TPU, which works only on Linux x86-64,", "torch_xla", "libtpu", "jax")


def compile_for(chip: Chip, traced: Traced, chips: int = 1) -> Compiled:
    """Compile the program for a slice of `chips` chips, and return the figures for one of them."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "step.mlirbc").write_bytes(traced.bytecode)
        start = time.monotonic()
        command = [sys.executable, "-m", "tpu_detection.runtime.offline.worker", chip.topology(chips), str(chips), name]
        command += map(str, traced.batched)
        worker = subprocess.run(command, env=os.environ | _ENVIRONMENT, capture_output=True, text=True)
        seconds = time.monotonic() - start
        if worker.returncode == 0:
            stats = json.loads((folder / "stats.json").read_text())
            module = parse_module((folder / "step.hlo").read_text())
            return Compiled(stats["bytes"], costs_of(module, chip), stats["flops"], seconds, exchanges_of(module))

    _refuse_small_memory(worker.stderr)
    if needed := _memory_wanted(worker.stderr):
        return Compiled(needed, None, 0.0, seconds)
    if worker.returncode < 0:
        raise InputError(
            f"The TPU compiler was killed by signal {-worker.returncode}. It needs up to 8 GB of free memory."
        )
    raise InputError(
        f"The TPU compiler failed. To get versions of jax and libtpu that work, run: {install_command('compile')}\n"
        + worker.stderr[-2000:]
    )


def _refuse_small_memory(errors: str) -> None:
    """Raise an error if a small on-chip memory such as vmem overflowed, which the compiler reports like HBM."""
    for found in _OVERFLOW.finditer(errors):
        # A single allocation need not name its memory, but only HBM has a gibibyte.
        is_small = found["limit"] and int(found["limit"]) < _UNITS["G"]
        if (space := found["space"] or found["home"] or ("vmem" if is_small else "hbm")) != "hbm":
            raise InputError(
                f"The TPU compiler ran out of {space}, a core's own small memory, which says nothing of the HBM that "
                "the step needs. One op is too large for it: try another image size, batch size, precision or chip."
                f"\n{found[0][:500]}"
            )


def _memory_wanted(errors: str) -> float | None:
    """Return the bytes that the compiler says a program needs, if it refused the program as too large."""
    if match := re.search(r"Used ([\d.]+)([KMGT]) of [\d.]+[KMGT] hbm", errors):
        return float(match[1]) * _UNITS[match[2]]
    match = re.search(r"Allocation \(size=(\d+)\) would exceed memory", errors)
    return int(match[1]) if match else None
