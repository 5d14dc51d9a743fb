"""Trace in a process of its own, on XLA's CPU backend.

XLA's device type is fixed once it starts, so tracing here would cost a notebook its TPU. A traced step also leaves
work pending on placeholders, which the next sync would run.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import loky

from tpu_detection.errors import InputError
from tpu_detection.machine.environment import CPU_BACKEND

Result = TypeVar("Result")
_ONE_DEVICE = {"CPU_NUM_DEVICES": "1", "XLA_USE_SPMD": "0", "XLA_PERSISTENT_CACHE_PATH": ""}
_NO_TORCHTPU = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}


def in_tracing_process(function: Callable[..., Result], *arguments: Any) -> Result:
    """Return `function(*arguments)` from a new process. Unlike multiprocessing, loky reruns no script of the user's."""
    pool = loky.ProcessPoolExecutor(1, env=CPU_BACKEND | _ONE_DEVICE | _NO_TORCHTPU)
    try:
        return pool.submit(function, *arguments).result()
    except loky.BrokenProcessPool as error:
        raise InputError(f"The process that traces the model died. It needs up to 4 GB of memory. ({error})") from error
    finally:
        pool.shutdown(kill_workers=True)
