"""Losses in float32. Those that take `valid` are means over the real samples of the batch, and 0 without any."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend import constant
from tpu_detection.backend.peers import batch_count
from tpu_detection.ops.boxes import Corners
from tpu_detection.ops.select import pick, positions

_SMOOTH_L1_BETA = 1 / 9
_FOCAL_ALPHA = 0.25
_EPSILON = 1e-7


def binary_loss(logits: Tensor, targets: Tensor, valid: Tensor) -> Tensor:
    """Return the mean binary cross-entropy. logits, targets: [B, R, ...]. valid: [B, R]."""
    return _total(binary_losses(logits, targets), valid) / batch_count(valid)


def binary_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each RoI's mean binary cross-entropy, as [B, R]. logits, targets: [B, R, ...]."""
    losses = F.binary_cross_entropy_with_logits(logits.float(), targets.float(), reduction="none")
    return losses.reshape(*logits.shape[:2], -1).mean(2)


def class_loss(logits: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
    """Return the mean cross-entropy. logits: [..., classes]. labels, valid: [...].

    torch's `cross_entropy` has NaN gradients on XLA if all samples are ignored.
    """
    return _total(class_losses(logits, labels), valid) / batch_count(valid)


def class_losses(logits: Tensor, labels: Tensor) -> Tensor:
    return -pick(logits.float().log_softmax(-1), labels)


def box_loss(deltas: Tensor, targets: Tensor, positive: Tensor, valid: Tensor) -> Tensor:
    """Return smooth L1, summed over the positives and divided by all samples. deltas, targets: [B, R, 4]."""
    losses = smooth_l1(deltas.float() - torch.where(positive[..., None], targets, 0), _SMOOTH_L1_BETA)
    return _total(losses.sum(-1), positive) / batch_count(valid)


def smooth_l1(difference: Tensor, beta: float) -> Tensor:
    error, limit = difference.abs(), constant(beta, difference)
    return torch.where(error < limit, 0.5 * error * error / limit, error - 0.5 * limit)


def focal_loss(logits: Tensor, labels: Tensor, positive: Tensor) -> Tensor:
    """Return each anchor's focal loss, summed over classes. logits: [B, N, classes]. labels, positive: [B, N]."""
    is_target = positions(logits.shape[2], labels) == torch.where(positive, labels, -1)[..., None]
    logits = logits.float()
    wrong = torch.where(is_target, -logits, logits)  # The logit of the wrong answer.
    weight = torch.where(is_target, constant(_FOCAL_ALPHA, wrong), constant(1 - _FOCAL_ALPHA, wrong))
    chance = wrong.sigmoid()
    return (weight * chance * chance * F.softplus(wrong)).sum(2)


def iou_and_giou(a: Corners, b: Corners, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return the IoU and the generalised IoU. `epsilon` is added to both denominators."""
    left, top, right, bottom = *map(torch.maximum, a[:2], b[:2]), *map(torch.minimum, a[2:], b[2:])
    shared = (right - left).clamp(min=0) * (bottom - top).clamp(min=0)
    hull = _signed_area([*map(torch.minimum, a[:2], b[:2]), *map(torch.maximum, a[2:], b[2:])])
    union = _signed_area(a) + _signed_area(b) - shared
    iou = shared / (union + epsilon)
    return iou, iou - (hull - union) / (hull + epsilon)


def iou_loss(boxes: Tensor, targets: Tensor, kind: str) -> Tensor:
    """Return the loss [...] of boxes [..., 4] against targets [..., 4]. `kind` is giou, diou or ciou."""
    overlap, generalised = iou_and_giou(boxes.unbind(-1), targets.unbind(-1), _EPSILON)
    if kind == "giou":
        return 1 - generalised
    (low, high), (target_low, target_high) = boxes.split(2, -1), targets.split(2, -1)
    size, target_size = high - low, target_high - target_low
    hull = torch.maximum(high, target_high) - torch.minimum(low, target_low)
    offset = (low + high - target_low - target_high) * 0.5
    loss = 1 - overlap + (offset * offset).sum(-1) / ((hull * hull).sum(-1) + _EPSILON)
    if kind == "diou":
        return loss
    angle = (target_size[..., 0] / target_size[..., 1]).atan() - (size[..., 0] / size[..., 1]).atan()
    mismatch = 4 / math.pi**2 * angle * angle
    return loss + (mismatch / (1 - overlap + mismatch + _EPSILON)).detach() * mismatch


def _signed_area(boxes: Corners) -> Tensor:
    return (boxes[2] - boxes[0]) * (boxes[3] - boxes[1])


def _total(losses: Tensor, valid: Tensor) -> Tensor:
    return torch.where(valid, losses, 0).sum()
