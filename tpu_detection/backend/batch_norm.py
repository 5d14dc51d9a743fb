"""Batch norm in plain ops, over a batch that several processes may share."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend.peers import of_each_process, process_count


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Apply `F.batch_norm` with statistics that cover the rows of all processes."""
    if not training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    values, axes, per_channel = input.float(), [0, *range(2, input.dim())], [-1, *[1] * (input.dim() - 2)]
    own_mean = values.mean(axes)
    own_variance = (values - own_mean.view(per_channel)).square().mean(axes)
    # Sums of squares would be simpler to exchange, but lose their digits where a mean is large.
    means, variances = of_each_process(torch.stack([own_mean, own_variance])).unbind(1)
    mean = means.mean(0)
    variance = (variances + (means - mean).square()).mean(0)
    if running_mean is not None and running_var is not None:
        count = input.numel() // input.shape[1] * process_count()
        running_mean.add_(momentum * (mean.detach() - running_mean))
        running_var.add_(momentum * (variance.detach() * (count / max(count - 1, 1)) - running_var))
    scale = (variance + eps).rsqrt()
    output = (values - mean.view(per_channel)) * (scale if weight is None else scale * weight).view(per_channel)
    return (output if bias is None else output + bias.view(per_channel)).to(input.dtype)
