"""The array operations that kernels are written in. They are a small part of XLA's own.

torch_xla builds them with its graph builder, TorchTPU with JAX, and a CPU or GPU runs them at once. Arrays also have
Python's arithmetic, comparisons and bitwise operators, but those do not broadcast. Rows are the first axis throughout.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

Array = Any
Kernel = Callable[..., Array]
"""A module-level function that takes a `Graph`, arrays and keyword settings, and returns one array."""
Reduction = Literal["or", "min", "max", "sum"]


class Graph(ABC):
    @abstractmethod
    def shape(self, array: Array) -> list[int]: ...

    @abstractmethod
    def dtype(self, array: Array) -> torch.dtype: ...

    @abstractmethod
    def full(self, shape: Sequence[int], value: float, dtype: torch.dtype) -> Array: ...

    @abstractmethod
    def iota(self, shape: Sequence[int], axis: int) -> Array:
        """Return each element's index along the axis, as int32."""

    @abstractmethod
    def broadcast(self, array: Array, shape: Sequence[int], axes: Sequence[int]) -> Array:
        """Broadcast to `shape`. `axes` gives the position there of each of the array's axes, in increasing order."""

    @abstractmethod
    def reshape(self, array: Array, shape: Sequence[int]) -> Array: ...

    @abstractmethod
    def cast(self, array: Array, dtype: torch.dtype) -> Array: ...

    @abstractmethod
    def bits(self, floats: Array) -> Array:
        """Reinterpret float32 values as int32."""

    @abstractmethod
    def slice(self, array: Array, start: int, stop: int, axis: int) -> Array: ...

    @abstractmethod
    def pad(self, array: Array, count: int) -> Array:
        """Append `count` columns of zeros to a matrix."""

    @abstractmethod
    def columns(self, array: Array, start: Array, count: int) -> Array:
        """Return `count` columns of a matrix, from a dynamic `start`."""

    @abstractmethod
    def with_columns(self, array: Array, start: Array, columns: Array) -> Array:
        """Return the matrix with `columns` written into it, from a dynamic `start`."""

    @abstractmethod
    def gather_rows(self, values: Array, index: Array) -> Array:
        """Index each row of values [B, N, ...] by its own row of index [B, R]."""

    @abstractmethod
    def scatter_rows(self, updates: Array, index: Array, shape: Sequence[int]) -> Array:
        """Compute the gradient of `gather_rows` for values of that `shape`."""

    @abstractmethod
    def where(self, condition: Array, chosen: Array, other: Array) -> Array: ...

    @abstractmethod
    def negated(self, flags: Array) -> Array: ...

    @abstractmethod
    def minimum(self, first: Array, second: Array) -> Array: ...

    @abstractmethod
    def maximum(self, first: Array, second: Array) -> Array: ...

    @abstractmethod
    def reduce(self, array: Array, reduction: Reduction, axes: Sequence[int]) -> Array:
        """Reduce along `axes`, keeping the array's type. "or" takes booleans, or integers that share no bit."""

    @abstractmethod
    def loop(
        self, condition: Callable[..., Array], body: Callable[..., Sequence[Array]], state: Sequence[Array]
    ) -> Sequence[Array]:
        """Run `state = body(graph, *state)` while `condition(graph, *state)`. Neither may capture another array."""

    def repeat(self, times: int, body: Callable[..., Sequence[Array]], state: Sequence[Array]) -> Array:
        """Run `state = body(graph, round, *state)` that many times, and return the first array of the state."""

        def counted(graph: Graph, number: Array, *state: Array) -> Sequence[Array]:
            return [number + graph.integer(1), *body(graph, number, *state)]

        return self.loop(lambda graph, number, *_: number < graph.integer(times), counted, [self.integer(0), *state])[1]

    def integer(self, value: int) -> Array:
        return self.full([], value, torch.int32)

    def full_like(self, array: Array, value: float) -> Array:
        return self.full(self.shape(array), value, self.dtype(array))

    def spread(self, per_row: Array, like: Array) -> Array:
        return self.broadcast(per_row, self.shape(like), [0])


def identity_of(reduction: Reduction, dtype: torch.dtype) -> float:
    """Return the value that a reduction starts from."""
    if reduction in ("or", "sum"):
        return False if dtype == torch.bool else 0
    if dtype.is_floating_point:
        return torch.inf if reduction == "min" else -torch.inf
    return torch.iinfo(dtype).max if reduction == "min" else torch.iinfo(dtype).min
