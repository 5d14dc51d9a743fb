"""Exact NMS in plain ATen ops, for a pt2 file. The arguments are those of the two ops in `ops.suppression`."""

import torch
from torch import Tensor

from tpu_detection.ops.boxes import iou, pairwise_iou
from tpu_detection.ops.select import positions


def keep_mask(boxes: Tensor, valid: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """Iterate "a box is kept if no kept box before it overlaps it" until nothing changes."""
    place = positions(boxes.shape[1], boxes)
    rivals = (
        (pairwise_iou(boxes, boxes) > threshold) & (place[:, None] < place) & (groups[:, :, None] == groups[:, None])
    )

    def refine(kept: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        return valid & ~(kept[:, :, None] & rivals).any(1), kept.clone()

    return torch.while_loop(
        lambda kept, before: (kept != before).any(), refine, (valid.clone(), torch.zeros_like(valid))
    )[0]


def top_indices(boxes: Tensor, scores: Tensor, valid: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    """Take the best box and drop those that it suppresses, `limit` times. Scores must not be negative."""
    rows, count = scores.shape
    corners, groups, place = boxes.permute(2, 0, 1).clone(), groups.clone(), positions(count, boxes)

    def take_best(done: Tensor, left: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        score, best = left.max(1, keepdim=True)
        overlaps = iou(corners.gather(2, best.expand(4, -1, -1)).unbind(), corners.unbind()) > threshold
        dropped = (overlaps & (groups == groups.gather(1, best))) | (place == best)
        newest = best.masked_fill(score < 0, count).int()
        return done + 1, left.masked_fill(dropped, -1), torch.cat([chosen[:, 1:], newest], 1)

    chosen = boxes.new_zeros(rows, limit, dtype=torch.int32)
    start = torch.zeros((), dtype=torch.int32), torch.where(valid, scores, -1), chosen
    return torch.while_loop(lambda done, *_: done < limit, take_best, start)[2]
