"""Turn a device's "out of memory" into advice."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tpu_detection.errors import InputError

# torch_xla drops the status code, and raises a failed compile as a ValueError. So the wording has to tell.
_WORDING = re.compile(r"RESOURCE_EXHAUSTED|out of memory|would exceed memory|attempting to (allocate|reserve)", re.I)


@contextmanager
def explaining_lack_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (RuntimeError, ValueError) as error:
        lines = [line for line in str(error).splitlines() if _WORDING.search(line)]
        if not lines and not isinstance(error, torch.OutOfMemoryError):
            raise
        raise InputError(f"{advice} ({(lines or [str(error)])[0]})") from error
