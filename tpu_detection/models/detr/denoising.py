"""Denoising queries in a fixed number of slots: copies of the objects with noise, which the decoder must restore.

With at most m objects in an image of the batch, a group is m near copies and then m far ones, which count as
background. As many groups are used as have `num_denoising` near copies in all, and at least one. The slots after them
are hidden from the other queries and from the losses, so the result is that of transformers' ragged form.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tpu_detection.backend import constant
from tpu_detection.backend.peers import batch_max
from tpu_detection.models.detr.sets import Objects, centres, corners
from tpu_detection.ops.select import positions, running_count

DRAWS = 10
"""The random numbers of a slot: whether its class changes, the new class, and each side's direction and distance."""


class Denoising(NamedTuple):
    features: Tensor
    """[B, slots, C]."""
    box_logits: Tensor
    """[B, slots, 4]."""
    attention_mask: Tensor
    """Added to the attention among the slots and then the model's own queries."""
    objects: Objects
    """[B, slots], valid for the near copies."""
    used: Tensor
    """[slots] bool."""


def slot_count(config: Any, objects: Objects) -> int:
    return 2 * max(int(config.num_denoising), objects.valid.shape[1])


def denoising_queries(config: Any, embedding: nn.Embedding, objects: Objects, noise: Tensor, queries: int) -> Denoising:
    """Make the noisy copies of the objects. noise: [B, slots, DRAWS] in [0, 1)."""
    slot = positions(noise.shape[1], noise)
    most = batch_max(objects.valid.sum(1, dtype=torch.int32).amax(0))
    # Counting multiples divides exactly, which a TPU's division does not.
    multiples = (slot + 1) * most
    block = (multiples[:, None] <= slot).sum(0, dtype=torch.int32)
    groups = (multiples <= constant(config.num_denoising, slot)).sum(dtype=torch.int32).clamp(min=1)
    used = slot < 2 * groups * most
    is_far = (block & 1).bool()

    rank = running_count(objects.valid) - 1
    is_source = (rank[:, None] == (slot - block * most)[:, None]) & objects.valid[:, None] & used[:, None]
    source = torch.where(is_source, positions(rank.shape[1], rank), constant(0, rank)).amax(2)
    copies = objects.at(source, is_source.any(2))

    group = torch.where(used, block - is_far.int(), constant(-1, block))
    return Denoising(
        _noisy_classes(copies, noise, config, embedding),
        _noisy_boxes(copies, noise, is_far, config.box_noise_scale),
        _attention_mask(group, queries),
        copies._replace(valid=copies.valid & ~is_far),
        used,
    )


def _noisy_classes(copies: Objects, noise: Tensor, config: Any, embedding: nn.Embedding) -> Tensor:
    count = config.num_labels
    changes = noise[:, :, 0] < constant(config.label_noise_ratio / 2, noise)
    classes = torch.where(changes, (noise[:, :, 1] * count).int().clamp(max=count - 1), copies.classes)
    chosen = F.linear(copies._replace(classes=classes).one_hot(count).float(), embedding.weight[:count].T)
    return torch.where(copies.valid[:, :, None], chosen.float(), embedding.weight[count].detach())


def _noisy_boxes(copies: Objects, noise: Tensor, is_far: Tensor, scale: float) -> Tensor:
    boxes = torch.where(copies.valid[:, :, None], copies.boxes, constant(0, copies.boxes))
    distances = noise[:, :, 6:] + is_far[:, None].float()
    shifts = torch.where(noise[:, :, 2:6] < constant(0.5, noise), -distances, distances)
    moved = torch.stack(list(corners(boxes)), 2) + shifts * (boxes[:, :, 2:] * (scale / 2)).repeat(1, 1, 2)
    noisy = centres(moved.clamp(0, 1).unbind(2))
    return (noisy.clamp(min=1e-5) / (1 - noisy).clamp(min=1e-5)).log()


def _attention_mask(group: Tensor, queries: int) -> Tensor:
    """Return a mask by which every query sees the model's own queries, and a denoising slot also sees its group."""
    own = constant(-2, group)
    group = torch.cat([group, own.expand(queries)])
    visible = (group[:, None] == group) | (group == own)
    zero = group.new_zeros((), dtype=torch.float32)
    return torch.where(visible, zero, constant(-math.inf, zero))
