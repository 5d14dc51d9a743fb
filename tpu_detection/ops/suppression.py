"""Exact greedy NMS on padded boxes.

Both forms are custom ops, since their number of rounds depends on the data. On a TPU that is a while loop in the
program. On other devices it is torchvision's kernel, called a row at a time.
"""

import numpy as np
import torch
from torch import Tensor

from tpu_detection.backend import front_end_of, is_static
from tpu_detection.backend.kernels.nms import nms_keep_mask, nms_top_indices


@torch.library.custom_op("tpu_detection::nms_keep", mutates_args=())
def nms_keep(boxes: Tensor, valid: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """Return which boxes survive, [M, N] bool. boxes: [M, N, 4], best first. valid, groups: [M, N].

    Boxes suppress one another only within a group.
    """
    if is_static(boxes.device):
        threshold = _round_down(threshold, boxes.dtype)
        return front_end_of(boxes.device).run(nms_keep_mask, boxes, valid, groups, threshold=threshold)
    keep = torch.zeros_like(valid)
    for row in range(len(boxes)):
        keep[row] = _keep_row(boxes[row], valid[row], groups[row], threshold)
    return keep


@torch.library.custom_op("tpu_detection::nms_top", mutates_args=())
def nms_top(boxes: Tensor, scores: Tensor, valid: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    """Return the `limit` best survivors, in `limit` rounds however many boxes there are.

    boxes: [M, N, 4], in any order. Returns [M, limit] int32 indices, best first, and N after the last survivor.
    Group ids must lie below 2**24.
    """
    if is_static(boxes.device):
        settings = {"threshold": _round_down(threshold, torch.float32), "limit": limit}
        return front_end_of(boxes.device).run(nms_top_indices, boxes, scores, valid, groups, **settings)
    chosen = torch.full((len(boxes), limit), boxes.shape[1], dtype=torch.int32, device=boxes.device)
    for row in range(len(boxes)):
        order = valid[row].nonzero()[:, 0]
        order = order[scores[row, order].argsort(descending=True, stable=True)]
        best = order[_keep_row(boxes[row, order], valid[row, order], groups[row, order], threshold)][:limit]
        chosen[row, : len(best)] = best
    return chosen


def _keep_row(boxes: Tensor, valid: Tensor, groups: Tensor, threshold: float) -> Tensor:
    from torchvision.ops import nms

    keep = torch.zeros_like(valid)
    for group in groups[valid].unique():
        members = (valid & (groups == group)).nonzero()[:, 0]
        keep[members[nms(boxes[members], -members.to(boxes.dtype), threshold)]] = True
    return keep


@nms_keep.register_fake
def _(boxes: Tensor, valid: Tensor, groups: Tensor, threshold: float) -> Tensor:
    return torch.empty_like(valid)


@nms_top.register_fake
def _(boxes: Tensor, scores: Tensor, valid: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    return boxes.new_empty((len(boxes), limit), dtype=torch.int32)


def _round_down(threshold: float, dtype: torch.dtype) -> float:
    """Return the float32 threshold that acts as the double does, with which torchvision compares a float32 IoU."""
    if dtype == torch.float64:
        return threshold
    rounded = np.float32(threshold)
    return float(np.nextafter(rounded, np.float32(-np.inf)) if float(rounded) > threshold else rounded)
