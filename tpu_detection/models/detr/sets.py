"""Match predicted sets of boxes to the objects, and the losses that all DETRs share.

Boxes here are a centre and a size, as fractions of the model's frame, and classes count from 0. S is the number of
separately matched sets, such as decoder layers, Q the number of queries in a set, and K that of class outputs.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend import constant
from tpu_detection.core.step_parts import step_part
from tpu_detection.models.common.losses import iou_and_giou
from tpu_detection.ops.boxes import Corners
from tpu_detection.ops.hungarian import Matches, hungarian_match
from tpu_detection.ops.select import look_up, positions, take


class Predictions(NamedTuple):
    logits: Tensor
    """[B, S, Q, K]."""
    boxes: Tensor
    """[B, S, Q, 4]."""


class Objects(NamedTuple):
    """An image's objects, [B, G], or each query's object, [B, S, Q]. Slots that are not valid hold a harmless box."""

    boxes: Tensor
    classes: Tensor
    valid: Tensor

    def at(self, index: Tensor, valid: Tensor) -> "Objects":
        """Return the objects in the slots `index`. index, valid: [B, ...]."""
        *sides, classes = (
            look_up(each, index.flatten(1)).view(index.shape) for each in (*self.boxes.unbind(2), self.classes)
        )
        return Objects(torch.stack(sides, -1), classes, valid)

    def one_hot(self, classes: int) -> Tensor:
        return (self.classes[..., None] == positions(classes, self.classes)) & self.valid[..., None]


def joined(sets: Sequence[Predictions]) -> Predictions:
    return Predictions(*(torch.cat([each.float() for each in field], 1) for field in zip(*sets, strict=True)))


def corners(boxes: Tensor) -> Corners:
    x, y, width, height = boxes.unbind(-1)
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def centres(boxes: Corners) -> Tensor:
    x1, y1, x2, y2 = boxes
    return torch.stack([(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1], -1)


def overlaps(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU and the generalised IoU. As in transformers, and unlike `iou_loss`, there is no epsilon."""
    return iou_and_giou(corners(first), corners(second), epsilon=0)


def match(
    scores: Tensor, boxes: Tensor, objects: Objects, class_cost: Callable[[Tensor], Tensor], weights: Sequence[float]
) -> Objects:
    """Return each query's object. The arguments are those of `pair_costs`."""
    with step_part("matching"):
        return objects.at(*assign(pair_costs(scores, boxes, objects, class_cost, weights), objects))


def pair_costs(
    scores: Tensor, boxes: Tensor, objects: Objects, class_cost: Callable[[Tensor], Tensor], weights: Sequence[float]
) -> Tensor:
    """Return costs [B, S, G, Q]. scores: [B, S, Q, K] probabilities. weights: of the class, L1 and GIoU costs."""
    own_scores = take(scores.detach().movedim(3, 1), objects.classes).transpose(1, 2)
    ours, theirs = boxes.detach()[:, :, None], objects.boxes[:, None, :, None]
    distance = sum((a - b).abs() for a, b in zip(ours.unbind(4), theirs.unbind(4), strict=True))
    return weights[0] * class_cost(own_scores) + weights[1] * distance - weights[2] * overlaps(ours, theirs)[1]


def assign(costs: Tensor, objects: Objects) -> Matches:
    """Return the slot of each query's object, [B, S, Q], in the matching with the least total of `costs`."""
    return hungarian_match(costs, objects.valid[:, None])


def focal_cost(scores: Tensor, alpha: float = 0.25, gamma: float = 2) -> Tensor:
    """Return how much the focal loss would rise if the query's target were that class, and not the background."""
    as_object = -alpha * (1 - scores) ** gamma * (scores + 1e-8).log()
    return as_object + (1 - alpha) * scores**gamma * (1 - scores + 1e-8).log()


def box_losses(boxes: Tensor, matched: Objects, l1_weight: Tensor, giou_weight: Tensor) -> dict[str, Tensor]:
    return {
        "loss_bbox": l1_weight * total((boxes - matched.boxes).abs().sum(3), matched.valid),
        "loss_giou": giou_weight * total(1 - overlaps(boxes, matched.boxes)[1], matched.valid),
    }


def cross_entropy(logits: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """Return the sigmoid cross-entropy, with a weight on each of its two terms."""
    return -positive * F.logsigmoid(logits) - negative * F.logsigmoid(-logits)


def total(values: Tensor, counted: Tensor, axes: tuple[int, ...] | None = None) -> Tensor:
    return torch.where(counted, values, constant(0, values)).sum(axes)
