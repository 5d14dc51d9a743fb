"""Lower transposed convolutions, which include every convolution's input gradient, in the form that torch_xla uses.

TorchTPU marks the window as reversed, where torch_xla and JAX reverse the kernel. XLA's CPU backend has no fast code
for the first form, and takes fifty times as long. The TPU compiler's estimates were made on the second.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tpu_detection.backend.torchtpu import private

aten = torch.ops.aten
Pair = Sequence[int]


def _convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair, dilation: Pair, *rest: Any
) -> Any:
    transposed, extra, groups = rest
    if not (transposed and _is_planar(input, weight)):
        return NotImplemented
    output = _transposed(input, weight, stride, padding, dilation, extra, groups)
    return output if bias is None else output + bias[:, None, None]


def _convolution_backward(gradient: Tensor, input: Tensor, weight: Tensor, *rest: Any) -> Any:
    _, stride, padding, dilation, transposed, _, groups, wanted = rest
    if transposed or not (wanted[0] and _is_planar(gradient, weight)):
        return NotImplemented
    sides = zip(input.shape[2:], weight.shape[2:], *map(_both, (stride, padding, dilation)), strict=True)
    unread = [(side + 2 * pad - gap * (width - 1) - 1) % step for side, width, step, pad, gap in sides]
    others = aten.convolution_backward(gradient, input, weight, *rest[:-1], [False, *wanted[1:]])[1:]
    return _transposed(gradient, weight, stride, padding, dilation, unread, groups), *others


def _transposed(
    maps: Tensor, weight: Tensor, stride: Pair, padding: Pair, dilation: Pair, extra: Pair, groups: int
) -> Tensor:
    from tpu_detection.backend.torchtpu import graph

    sides = zip(weight.shape[2:], *map(_both, (padding, dilation, extra)), strict=True)
    margins = tuple((gap * (width - 1) - pad, gap * (width - 1) - pad + more) for width, pad, gap, more in sides)
    settings = {"stride": _both(stride), "margins": margins, "dilation": _both(dilation), "groups": groups}
    return graph.run_kernel(graph.transposed_convolution, maps, weight, **settings, precision=private.precision().name)


def _is_planar(maps: Tensor, weight: Tensor) -> bool:
    return maps.device.type == "tpu" and maps.dim() == 4 and maps.dtype == weight.dtype and maps.numel() > 0


def _both(values: Pair) -> tuple[int, int]:
    """Return a value for each axis, where one number stands for both."""
    return values[0], values[-1]


LOWERINGS: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
}
"""Each of these functions returns NotImplemented for a call that it leaves to TorchTPU."""
