"""Sort boxes into foreground and background by their overlap with the ground truth."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tpu_detection.backend import constant
from tpu_detection.core.structures import Instances
from tpu_detection.ops.boxes import Corners, iou, pairwise_iou
from tpu_detection.ops.select import look_up, pick


@dataclass
class Matcher:
    high_threshold: float
    low_threshold: float
    allow_low_quality_matches: bool = False
    """Also count as positive each object's best boxes, however little they overlap it."""

    def __call__(self, gt: Instances, box_sets: Sequence[Corners]) -> tuple[Tensor, Tensor]:
        """Return which boxes are positive and which negative, as [B, N] over all sets. The rest are ignored.

        box_sets: corners that broadcast to [B or 1, 1, ...]. A grid of anchors stays unexpanded that way.
        """
        overlaps = [_overlaps(gt, corners) for corners in box_sets]  # [B, G, ...] each
        if self.allow_low_quality_matches:
            peak = torch.stack([_peak(gt, corners) for corners in box_sets]).amax(0)
            # No overlap reaches 2, so padding ties with nothing, and a tie passes any threshold.
            peak = torch.where(gt.valid, peak, 2.0)
            overlaps = [torch.where(each >= _per_object(peak, each), 2.0, each) for each in overlaps]
        best = torch.cat([each.amax(1).flatten(1) for each in overlaps], 1)
        positive = best >= constant(self.high_threshold, best)
        return positive, ~positive & (best < constant(self.low_threshold, best))


def closest_object(gt: Instances, boxes: Tensor) -> Tensor:
    """Return the slot of the object that each of boxes [B, N, 4] overlaps most: [B, N] int32."""
    return torch.where(gt.valid[:, :, None], pairwise_iou(gt.boxes, boxes), -1.0).argmax(1).int()


def matched_objects(gt: Instances, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Return the boxes [B, N, 4] and labels [B, N] of the objects in `slots` [B, N]."""
    assert gt.labels is not None
    return torch.stack([look_up(edge, slots) for edge in gt.boxes.unbind(-1)], -1), look_up(gt.labels, slots)


def _peak(gt: Instances, corners: Corners) -> Tensor:
    """Return each object's largest overlap, [B, G]. On a grid it is at some shape's best column and best row."""
    x1, y1, x2, y2 = corners
    if x1.shape != y1.shape:
        left, top, right, bottom = (_per_object(edge, x1) for edge in gt.boxes.unbind(-1))
        x1, x2 = _best_span(x1, x2, left, right)
        y1, y2 = _best_span(y1.transpose(-1, -2), y2.transpose(-1, -2), top, bottom)
    return _overlaps(gt, (x1, y1, x2, y2)).flatten(2).amax(2)


def _best_span(starts: Tensor, ends: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Return the span along the last axis that overlaps most with the interval from `low` to `high`."""
    best = (torch.minimum(ends, high) - torch.maximum(starts, low)).argmax(-1).int()
    return pick(starts, best)[..., None], pick(ends, best)[..., None]


def _overlaps(gt: Instances, corners: Corners) -> Tensor:
    overlaps = iou([_per_object(edge, corners[0]) for edge in gt.boxes.unbind(-1)], corners)
    # -1, not 0: an image without objects must match nothing, even at a threshold of 0.
    return torch.where(_per_object(gt.valid, overlaps), overlaps, -1.0)


def _per_object(values: Tensor, like: Tensor) -> Tensor:
    return values.view(*values.shape, *[1] * (like.dim() - 2))
