"""`Graph` in JAX, which is TorchTPU's way to a while loop. JAX only writes the StableHLO, and runs nothing."""

import ast
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax
from torch import Tensor

from tpu_detection.backend.kernels.graph import Array, Graph, Kernel, Reduction, identity_of
from tpu_detection.backend.torchtpu import private

_REDUCERS: dict[Reduction, Any] = {"or": lax.bitwise_or, "min": lax.min, "max": lax.max, "sum": lax.add}
_ROWS = (0, 1)
_jax: Any = jax
"""mypy sees the older JAX that goes with torch_xla."""

# Lowering looks for a default device, and JAX must not claim TorchTPU's chip.
if not jax.config.values["jax_platforms"]:
    jax.config.update("jax_platforms", "cpu")


class JaxGraph(Graph):
    where: Any = staticmethod(lax.select)
    negated: Any = staticmethod(lax.bitwise_not)
    minimum: Any = staticmethod(lax.min)
    maximum: Any = staticmethod(lax.max)
    reshape: Any = staticmethod(lax.reshape)
    broadcast: Any = staticmethod(lax.broadcast_in_dim)
    concatenate: Any = staticmethod(lax.concatenate)
    einsum: Any = staticmethod(jnp.einsum)

    def shape(self, array: Array) -> list[int]:
        return list(array.shape)

    def dtype(self, array: Array) -> torch.dtype:
        return getattr(torch, array.dtype.name)

    def full(self, shape: Sequence[int], value: float, dtype: torch.dtype) -> Array:
        return lax.full(shape, value, _jax_type(dtype))

    def iota(self, shape: Sequence[int], axis: int) -> Array:
        return lax.broadcasted_iota(jnp.int32, shape, axis)

    def cast(self, array: Array, dtype: torch.dtype) -> Array:
        return array.astype(_jax_type(dtype))

    def bits(self, floats: Array) -> Array:
        return lax.bitcast_convert_type(floats, jnp.int32)

    def slice(self, array: Array, start: int, stop: int, axis: int) -> Array:
        return lax.slice_in_dim(array, start, stop, axis=axis)

    def pad(self, array: Array, count: int) -> Array:
        return jnp.pad(array, [(0, 0), (0, count)])

    def columns(self, array: Array, start: Array, count: int) -> Array:
        return lax.dynamic_slice_in_dim(array, start, count, 1, allow_negative_indices=False)

    def with_columns(self, array: Array, start: Array, columns: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(array, columns, start, 1, allow_negative_indices=False)

    def gather_rows(self, values: Array, index: Array) -> Array:
        axes = lax.GatherDimensionNumbers(tuple(range(2, values.ndim)), _ROWS, _ROWS)
        return lax.gather(values, self._with_rows(index), axes, (1, 1, *values.shape[2:]), mode="promise_in_bounds")

    def scatter_rows(self, updates: Array, index: Array, shape: Sequence[int]) -> Array:
        axes = lax.ScatterDimensionNumbers(tuple(range(2, len(shape))), _ROWS, _ROWS)
        zeros = jnp.zeros(shape, updates.dtype)
        return lax.scatter_add(zeros, self._with_rows(index), updates, axes, mode="promise_in_bounds")

    def reduce(self, array: Array, reduction: Reduction, axes: Sequence[int]) -> Array:
        start = array.dtype.type(identity_of(reduction, self.dtype(array)))
        return lax.reduce(array, start, _REDUCERS[reduction], axes)

    def loop(
        self, condition: Callable[..., Array], body: Callable[..., Sequence[Array]], state: Sequence[Array]
    ) -> Sequence[Array]:
        return lax.while_loop(lambda state: condition(self, *state), lambda state: [*body(self, *state)], [*state])

    def computed_together(self, *arrays: Array) -> Sequence[Array]:
        return lax.optimization_barrier(arrays)

    def _with_rows(self, index: Array) -> Array:
        return jnp.stack([self.iota(index.shape, 0), index.astype(jnp.int32)], 2)


def einsum(graph: JaxGraph, first: Array, second: Array, *, equation: str) -> Array:
    return graph.einsum(equation, first, second)


def running_count(_: JaxGraph, flags: Array) -> Array:
    return lax.cumsum(flags.astype(jnp.int32), flags.ndim - 1)


def argmax(_: JaxGraph, values: Array, *, axis: int) -> Array:
    return lax.argmax(values, axis, jnp.int32)


def barrier(graph: JaxGraph, array: Array) -> Array:
    """Add an optimisation barrier. XLA's CPU backend drops those before it fuses, so there add a loop as well.

    The loop changes nothing. It runs a round only if the array begins with a NaN, which no compiler can know.
    """
    (array,) = graph.computed_together(array)
    if not private.runs_on_the_cpu_backend() or not array.size:
        return array

    def unchanged(_: Graph, is_nan: Array, array: Array) -> Sequence[Array]:
        return [~is_nan, jnp.where(is_nan, array, jnp.zeros_like(array))]

    return graph.loop(lambda _, is_nan, array: is_nan, unchanged, [jnp.isnan(array.ravel()[0]), array])[1]


def transposed_convolution(
    _: JaxGraph, maps: Array, weight: Array, *, stride: Any, margins: Any, dilation: Any, groups: int, precision: str
) -> Array:
    """Apply a transposed convolution with torch's weight layout: [in, out / groups, height, width]."""
    by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(0, 1)
    kernel = lax.rev(by_group.reshape(len(by_group), -1, *weight.shape[2:]), (2, 3))
    axes = "NCHW", "IOHW", "NCHW"
    return lax.conv_general_dilated(
        maps, kernel, (1, 1), margins, stride, dilation, axes, groups, precision=lax.Precision[precision]
    )


def map_rows(graph: JaxGraph, *arrays: Array, function: str, **settings: Any) -> Array:
    def one_row(*rows: Array) -> Array:
        return pkgutil.resolve_name(function)(graph, *rows, **settings)

    def one_round(_: Graph, number: Array, results: Array, *arrays: Array) -> Sequence[Array]:
        rows = (lax.dynamic_slice_in_dim(each, number, 1, allow_negative_indices=False) for each in arrays)
        return [
            lax.dynamic_update_slice_in_dim(results, one_row(*rows), number, 0, allow_negative_indices=False),
            *arrays,
        ]

    whole = jax.eval_shape(one_row, *arrays)
    return graph.repeat(whole.shape[0], one_round, [jnp.zeros(whole.shape, whole.dtype), *arrays])


def run_kernel(kernel: Kernel, *tensors: Tensor, **settings: Any) -> Tensor:
    return _run(name_of(kernel), f"{tuple(settings.items())}", [each.detach() for each in tensors])


def name_of(function: Callable[..., Any]) -> str:
    return f"{function.__module__}:{function.__name__}"


def _call(kernel: str, settings: str, arrays: list[jax.Array]) -> jax.Array:
    return pkgutil.resolve_name(kernel)(JaxGraph(), *arrays, **dict(ast.literal_eval(settings)))


private.hide_api_warnings()
_jax_op = torch.tpu.pallas.jax_op("tpu_detection::jax_kernel", _call)  # type: ignore[attr-defined]


@torch.library.custom_op("tpu_detection::kernel", mutates_args=())
def _run(kernel: str, settings: str, tensors: list[Tensor]) -> Tensor:
    """Run the kernel named "module:name", with `settings` given as a Python literal of (name, value) pairs.

    An op's arguments can hold neither a function nor a dict. Without 64 bits, JAX would misread int64 and float64.
    """
    with _jax.enable_x64(True):
        return _jax_op(kernel, settings, tensors)


@_run.register_fake
def _(kernel: str, settings: str, tensors: list[Tensor]) -> Tensor:
    arrays = [jax.ShapeDtypeStruct(each.shape, _jax_type(each.dtype)) for each in tensors]
    with _jax.enable_x64(True):
        result = jax.eval_shape(lambda *arrays: _call(kernel, settings, list(arrays)), *arrays)
    return tensors[0].new_empty(result.shape, dtype=JaxGraph().dtype(result))


def _jax_type(dtype: torch.dtype) -> Any:
    return jnp.dtype(str(dtype).removeprefix("torch."))
