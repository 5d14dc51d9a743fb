"""Measure the host's memory, and give advice when any memory runs out."""

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tpu_detection.errors import InputError

# torch_xla drops the status code, and raises a failed compile as a ValueError. So only the text identifies it.
_WORDING = re.compile(
    r"RESOURCE_EXHAUSTED|out of memory|would exceed memory|can't allocate memory|attempting to (allocate|reserve)", re.I
)


def host_memory() -> float:
    """Return the machine's memory in bytes, or this process's limit if that is lower, or infinity if unknown."""
    if sys.platform == "win32":
        return math.inf
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), limit if limit > 0 else math.inf)


def peak_host_memory() -> float:
    """Return this process's peak resident memory in bytes, or NaN if unknown."""
    if sys.platform == "win32":
        return math.nan
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def explaining_lack_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (RuntimeError, ValueError, MemoryError) as error:
        lines = [line for line in str(error).splitlines() if _WORDING.search(line)]
        if not lines and not isinstance(error, torch.OutOfMemoryError | MemoryError):
            raise
        raise InputError(f"{advice} ({(lines or [str(error)])[0]})") from error
