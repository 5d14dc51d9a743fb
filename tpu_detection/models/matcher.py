"""Sort boxes into foreground and background by their overlap with the ground truth."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tpu_detection.backend import constant
from tpu_detection.ops.boxes import Corners, iou, pairwise_iou
from tpu_detection.structures import Instances


@dataclass
class Matcher:
    high_threshold: float
    low_threshold: float
    allow_low_quality_matches: bool = False
    """Also count as positive each object's best boxes, however little they overlap it."""

    def __call__(self, gt: Instances, box_sets: Sequence[Corners]) -> tuple[Tensor, Tensor]:
        """Which boxes are positive and which negative, as [B, N] over all sets in turn. The rest are ignored.

        box_sets: corners that broadcast to [B or 1, 1, ...]. A grid of anchors stays unexpanded that way.
        """
        overlaps = [_overlaps(gt, corners) for corners in box_sets]  # [B, G, ...] each
        best = torch.cat([each.amax(1).flatten(1) for each in overlaps], 1)
        positive = best >= constant(self.high_threshold, best)
        if self.allow_low_quality_matches:
            peak = torch.stack([each.amax(list(range(2, each.dim()))) for each in overlaps]).amax(0)
            # No overlap equals 2, so padding ties with nothing.
            peak = torch.where(gt.valid, peak, 2.0)
            ties = [(each == _per_object(peak, each)).any(1).flatten(1) for each in overlaps]
            positive = positive | torch.cat(ties, 1)
        return positive, ~positive & (best < constant(self.low_threshold, best))


def closest_object(gt: Instances, boxes: Tensor) -> Tensor:
    """The slot of the object that each of boxes [B, N, 4] overlaps most: [B, N] int32."""
    return torch.where(gt.valid[:, :, None], pairwise_iou(gt.boxes, boxes), -1.0).argmax(1).int()


def _overlaps(gt: Instances, corners: Corners) -> Tensor:
    overlaps = iou([_per_object(edge, corners[0]) for edge in gt.boxes.unbind(-1)], corners)
    # -1, not 0: an image without objects must match nothing, even at a threshold of 0.
    return torch.where(_per_object(gt.valid, overlaps), overlaps, -1.0)


def _per_object(values: Tensor, like: Tensor) -> Tensor:
    return values.view(*values.shape, *[1] * (like.dim() - 2))
