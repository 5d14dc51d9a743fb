"""Memory that the loader's workers fill and the trainer reads, so that no batch is copied through a pipe.

The memory is a file without a name. On Linux that lies in memory but outside /dev/shm, which containers keep small.
"""

import math
import mmap
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tpu_detection.data.loading.batch_maker import Made


def nameless_file(size: int) -> IO[bytes]:
    """Open a file of `size` bytes, or an empty one if there is no room. Only written pages take memory."""
    file = open(os.memfd_create("tpu-detection"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()  # noqa: SIM115
    with suppress(OSError):
        file.truncate(size)
    return file


@dataclass(frozen=True)
class _Shared:
    start: int
    shape: Sequence[int]
    dtype: torch.dtype


class SharedBatches:
    """Buffers of `size` bytes, each for one batch's pixels and masks. What does not fit goes through the pipe."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._size, self._free, self._end = size, 0, 0
        try:
            self._bytes = torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)
        except (OSError, ValueError):
            self._bytes = torch.empty(0, dtype=torch.uint8)

    def begin(self, place: int) -> None:
        self._free, self._end = place * self._size, min((place + 1) * self._size, len(self._bytes))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        start = -(-self._free // dtype.itemsize) * dtype.itemsize
        if (end := start + math.prod(shape) * dtype.itemsize) > self._end:
            return torch.empty(shape, dtype=dtype)
        self._free = end
        return self._at(_Shared(start, shape, dtype))

    def pack(self, made: Made) -> Any:
        def packed(tensor: Tensor) -> _Shared | np.ndarray:
            start = tensor.data_ptr() - self._bytes.data_ptr()
            is_shared = 0 <= start < len(self._bytes)
            return _Shared(start, tuple(tensor.shape), tensor.dtype) if is_shared else tensor.numpy()

        images, targets = made.batch
        if (masks := targets.masks) is not None:
            targets = targets._replace(masks=self.empty(masks.shape, masks.dtype).copy_(masks))
        return pytree.tree_map_only(Tensor, packed, made._replace(batch=(images, targets)))

    def unpack(self, packed: Any) -> Made:
        return pytree.tree_map_only(_Shared, self._at, pytree.tree_map_only(np.ndarray, torch.from_numpy, packed))

    def _at(self, part: _Shared) -> Tensor:
        size = math.prod(part.shape) * part.dtype.itemsize
        return self._bytes[part.start : part.start + size].view(part.dtype).view(*part.shape)
