"""Losses over padded samples. Each is a mean over the real samples of the whole batch, and 0 without any."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend import constant
from tpu_detection.ops.select import pick

_SMOOTH_L1_BETA = 1 / 9


def binary_loss(logits: Tensor, targets: Tensor, valid: Tensor) -> Tensor:
    """logits, targets: [B, R, ...]. valid: [B, R]."""
    losses = F.binary_cross_entropy_with_logits(logits.float(), targets.float(), reduction="none")
    return _total(losses.view(*valid.shape, -1).mean(2), valid) / _count(valid)


def class_loss(logits: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
    """logits: [..., classes]. labels, valid: [...]. On XLA `cross_entropy` has NaN gradients if all are ignored."""
    return _total(-pick(logits.float().log_softmax(-1), labels), valid) / _count(valid)


def box_loss(deltas: Tensor, targets: Tensor, positive: Tensor, valid: Tensor) -> Tensor:
    """Smooth L1, summed over the positives and divided by all samples. deltas, targets: [B, R, 4]."""
    error = (deltas.float() - torch.where(positive[..., None], targets, 0)).abs()
    beta = constant(_SMOOTH_L1_BETA, error)
    losses = torch.where(error < beta, 0.5 * error * error / beta, error - 0.5 * beta)
    return _total(losses.sum(-1), positive) / _count(valid)


def _total(losses: Tensor, valid: Tensor) -> Tensor:
    return torch.where(valid, losses, 0).sum()


def _count(valid: Tensor) -> Tensor:
    return valid.float().sum().clamp(min=1)
