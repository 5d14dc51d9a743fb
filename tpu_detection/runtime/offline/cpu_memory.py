"""Ask XLA's CPU compiler how much memory a program needs, without running it."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tpu_detection.backend.xla import private
from tpu_detection.errors import InputError
from tpu_detection.runtime.device import open_device
from tpu_detection.runtime.offline.tracing import outputs_of

_FLAGS = (
    # The usual schedule keeps tensors alive so that threads can work side by side. A TPU runs one op at a time.
    "--xla_cpu_enable_concurrency_optimized_scheduler=false",
    # The machine code is never run, and the memory is laid out before it is made.
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_dump_hlo_as_text=true",
)
Call = tuple[Callable[[], Any], Sequence[Tensor]]
"""A function to trace, and the tensors that it may update."""


def compiled_bytes(prepare: Callable[[torch.device], Call], folder: Path) -> int:
    """Return the bytes of the arguments, results and scratch space of the call that `prepare` sets up on a device.

    This starts XLA with flags of its own, so it needs a new process. XLA writes its reports to the empty `folder`.
    """
    os.chdir(folder)  # A flag cannot hold a path with spaces.
    os.environ["XLA_FLAGS"] = " ".join([*_FLAGS, "--xla_dump_to=."])
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # XLA announces each report. Errors come as exceptions.
    function, state = prepare(open_device("xla").torch)
    private.compile_graph(outputs_of(function(), state), [])
    reports = sorted(folder.glob("*memory-usage-report.txt"))
    if not (reports and (total := re.search(r"Total bytes used: (\d+)", reports[-1].read_text()))):
        raise InputError("This torch_xla does not report a program's memory. Install torch_xla 2.9.")
    return int(total[1])
