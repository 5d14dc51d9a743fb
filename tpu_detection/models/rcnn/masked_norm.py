"""Run a RoI head so that padded RoIs stay out of its batch-norm statistics."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from tpu_detection.backend.peers import batch_sum


def run_head(head: nn.Module, rois: Tensor, valid: Tensor) -> Tensor:
    """Run `head` on rois [N, C, ...] with valid [N]. `check_parts` ensures that its norms sit in Sequentials."""
    if not uses_batch_statistics(head):
        return head(rois)
    if isinstance(head, _BatchNorm):
        return _masked_batch_norm(head, rois, valid)
    assert isinstance(head, nn.Sequential)
    for layer in head:
        rois = run_head(layer, rois, valid)
    return rois


def uses_batch_statistics(module: nn.Module) -> bool:
    return any(
        isinstance(each, _BatchNorm) and (each.training or each.running_mean is None) for each in module.modules()
    )


def _masked_batch_norm(norm: _BatchNorm, rois: Tensor, valid: Tensor) -> Tensor:
    axes = [0, *range(2, rois.dim())]
    per_channel = [1, -1, *[1] * (rois.dim() - 2)]
    real = valid.view(-1, *[1] * (rois.dim() - 1))
    count = batch_sum(valid.float().sum()) * rois.shape[2:].numel()

    values = torch.where(real, rois.float(), 0)
    mean = batch_sum(values.sum(axes)) / count.clamp(min=1)
    centred = torch.where(real, values - mean.view(per_channel), 0)
    variance = batch_sum((centred * centred).sum(axes)) / count.clamp(min=1)
    if norm.training:
        _update_running_statistics(norm, mean.detach(), variance.detach(), count)

    normalised = centred * (variance + norm.eps).rsqrt().view(per_channel)
    if norm.affine:
        normalised = normalised * norm.weight.view(per_channel) + norm.bias.view(per_channel)
    return normalised.to(rois.dtype)


def _update_running_statistics(norm: _BatchNorm, mean: Tensor, variance: Tensor, count: Tensor) -> None:
    if norm.running_mean is None or norm.running_var is None or norm.num_batches_tracked is None:
        return
    norm.num_batches_tracked.add_(1)
    momentum = 1 / norm.num_batches_tracked.float() if norm.momentum is None else norm.momentum
    # A batch without RoIs has no statistics to add.
    rate = count.clamp(max=1) * momentum
    norm.running_mean.add_(rate * (mean - norm.running_mean))
    norm.running_var.add_(rate * (variance * count / (count - 1).clamp(min=1) - norm.running_var))
