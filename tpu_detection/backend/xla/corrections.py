"""Layers that behave on torch_xla as they do on other devices."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor


def batch_norm(input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, **options: Any) -> Tensor:
    """Apply batch norm and keep the input's type. torch_xla's autocast would widen it, and all that follows."""
    if running_mean is None or running_var is None:
        output = F.batch_norm(input, running_mean, running_var, **options)
    elif options["training"]:
        output = _norm_by_batch(input, running_mean, running_var, **options)
    else:
        output = _norm_by_running(input, running_mean, running_var, **options)
    return output.to(input.dtype)


def _norm_by_batch(input: Tensor, running_mean: Tensor, running_var: Tensor, **options: Any) -> Tensor:
    """Normalise by the batch. The running variance gets the unbiased estimate, where torch_xla adds the biased."""
    updated, momentum = running_var.clone(), options["momentum"]
    output = F.batch_norm(input, running_mean, updated, **options)
    added = updated.detach() - running_var * (1 - momentum)
    running_var.copy_(updated.detach() + added / (input.numel() // input.shape[1] - 1))
    return output


def _norm_by_running(
    input: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, **_: Any
) -> Tensor:
    """Normalise by the running statistics. torch_xla's version fails in the backward pass of a norm in eval mode."""
    per_channel = [-1, *[1] * (input.dim() - 2)]
    scale = (variance + eps).rsqrt()
    output = (input - mean.view(per_channel)) * (scale if weight is None else scale * weight).view(per_channel)
    return output if bias is None else output + bias.view(per_channel)


def average_pool(
    input: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Pool without torch_xla's CPU fallback for `ceil_mode` with `count_include_pad`, if there is no padding."""
    counts_padding = count_include_pad and any(padding if isinstance(padding, Sequence) else [padding])
    return F.avg_pool2d(input, kernel_size, stride, padding, ceil_mode, counts_padding, divisor_override)
