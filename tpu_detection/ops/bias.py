"""Add a layer's bias so that its gradient is summed in float32.

In bf16 both front ends ask XLA for a bf16 sum. The CPU backend rounds after every term, and loses half of a large sum.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpu_detection.backend import is_static_bf16


def with_bias(layer: Callable[[Tensor | None], Tensor], bias: Tensor | None, axis: int) -> Tensor:
    """Return `layer(bias)`, with a float32 gradient for the bias. `axis` is the output's channel axis."""
    if bias is None or not (bias.requires_grad and is_static_bf16(bias.device)):
        return layer(bias)
    return _AddBias.apply(layer(None), bias, axis)


class _AddBias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, bias: Tensor, axis: int) -> Tensor:
        ctx.axis = axis % output.dim()
        return output + bias.to(output.dtype).view(-1, *[1] * (output.dim() - 1 - ctx.axis))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        others = [axis for axis in range(gradient.dim()) if axis != ctx.axis]
        return gradient, gradient.float().sum(others) if others else gradient.float(), None
