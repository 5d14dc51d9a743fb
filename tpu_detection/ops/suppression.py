"""Exact greedy NMS on padded boxes.

Both forms are custom ops, since their number of rounds depends on the data. On XLA that is a while loop in the
graph, and on TorchTPU a loop in Python. On other devices it is torchvision's kernel, called a row at a time.
"""

import numpy as np
import torch
from torch import Tensor

from tpu_detection.backend import is_static
from tpu_detection.ops import nms_rounds


@torch.library.custom_op("tpu_detection::nms_keep", mutates_args=())
def nms_keep(boxes: Tensor, valid: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """Which boxes survive. boxes: [M, N, 4], best first. valid, groups: [M, N]. Returns [M, N] bool.

    Boxes suppress one another only within a group.
    """
    if is_static(boxes.device):
        threshold = _round_down(threshold, boxes.dtype)
        return nms_rounds.keep_mask(nms_rounds.python_loop, boxes, valid, groups, threshold)
    keep = torch.zeros_like(valid)
    for row in range(len(boxes)):
        keep[row] = _keep_row(boxes[row], valid[row], groups[row], threshold)
    return keep


@torch.library.custom_op("tpu_detection::nms_top", mutates_args=())
def nms_top(boxes: Tensor, scores: Tensor, valid: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    """The `limit` best survivors, in `limit` rounds however many boxes there are.

    boxes: [M, N, 4], in any order. Returns [M, limit] int32 indices, best first, and N after the last survivor.
    Group ids must lie below 2**24.
    """
    if is_static(boxes.device):
        threshold = _round_down(threshold, torch.float32)
        return nms_rounds.top_indices(nms_rounds.python_loop, boxes, scores, valid, groups, threshold, limit)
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


@nms_keep.register_kernel("xla")
def _(boxes: Tensor, valid: Tensor, groups: Tensor, threshold: float) -> Tensor:
    from tpu_detection.backend.xla.nms_loops import keep_mask

    return keep_mask(boxes, valid, groups, threshold=_round_down(threshold, boxes.dtype))


@nms_top.register_kernel("xla")
def _(boxes: Tensor, scores: Tensor, valid: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    from tpu_detection.backend.xla.nms_loops import top_indices

    return top_indices(boxes, scores, valid, groups, threshold=_round_down(threshold, torch.float32), limit=limit)


def _round_down(threshold: float, dtype: torch.dtype) -> float:
    """torchvision compares a float32 IoU with a double. This is the float32 that gives the same answers."""
    if dtype == torch.float64:
        return threshold
    rounded = np.float32(threshold)
    return float(np.nextafter(rounded, np.float32(-np.inf)) if float(rounded) > threshold else rounded)
