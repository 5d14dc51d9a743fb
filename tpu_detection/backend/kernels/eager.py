"""`Graph` on ordinary tensors, for a device that runs each op at once. A loop reads one flag a round."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend.kernels.graph import Graph, Reduction


class EagerGraph(Graph):
    where: Any = staticmethod(torch.where)
    negated: Any = staticmethod(torch.logical_not)
    minimum: Any = staticmethod(torch.minimum)
    maximum: Any = staticmethod(torch.maximum)
    reshape: Any = staticmethod(torch.reshape)

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def shape(self, array: Tensor) -> list[int]:
        return list(array.shape)

    def dtype(self, array: Tensor) -> torch.dtype:
        return array.dtype

    def full(self, shape: Sequence[int], value: float, dtype: torch.dtype) -> Tensor:
        return torch.full(shape, value, dtype=dtype, device=self._device)

    def iota(self, shape: Sequence[int], axis: int) -> Tensor:
        return self.broadcast(torch.arange(shape[axis], dtype=torch.int32, device=self._device), shape, [axis])

    def broadcast(self, array: Tensor, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
        return array[tuple(slice(None) if axis in axes else None for axis in range(len(shape)))].expand(shape)

    def cast(self, array: Tensor, dtype: torch.dtype) -> Tensor:
        return array.to(dtype)

    def bits(self, floats: Tensor) -> Tensor:
        return floats.view(torch.int32)

    def slice(self, array: Tensor, start: int, stop: int, axis: int) -> Tensor:
        return array.narrow(axis, start, stop - start).contiguous()

    def pad(self, array: Tensor, count: int) -> Tensor:
        return F.pad(array, (0, count))

    def columns(self, array: Tensor, start: Tensor, count: int) -> Tensor:
        return array.index_select(1, start + torch.arange(count, device=self._device))

    def with_columns(self, array: Tensor, start: Tensor, columns: Tensor) -> Tensor:
        return array.index_copy(1, start + torch.arange(columns.shape[1], device=self._device), columns)

    def gather_rows(self, values: Tensor, index: Tensor) -> Tensor:
        return values[self.iota(index.shape, 0), index.clamp(0, values.shape[1] - 1)]

    def scatter_rows(self, updates: Tensor, index: Tensor, shape: Sequence[int]) -> Tensor:
        return updates.new_zeros(shape).index_put_((self.iota(index.shape, 0), index), updates, accumulate=True)

    def reduce(self, array: Tensor, reduction: Reduction, axes: Sequence[int]) -> Tensor:
        if reduction in ("min", "max"):
            return array.amin([*axes]) if reduction == "min" else array.amax([*axes])
        return array.any(tuple(axes)) if array.dtype == torch.bool else array.sum([*axes], dtype=array.dtype)

    def loop(
        self, condition: Callable[..., Tensor], body: Callable[..., Sequence[Tensor]], state: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        while condition(self, *state):
            state = body(self, *state)
        return state
