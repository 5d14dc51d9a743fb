"""NMS with torchvision's signatures, and a padded form for use inside a graph."""

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from tpu_detection.backend import constant, fetch
from tpu_detection.errors import InputError
from tpu_detection.ops.select import take
from tpu_detection.ops.suppression import nms_keep
from tpu_detection.ops.top_k import top_k


class BadShape(InputError, RuntimeError):
    """A wrong shape. It is also a RuntimeError, which is what torchvision raises and callers may catch."""


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Return the int64 indices of the boxes [N, 4] that survive, best first, as `torchvision.ops.nms` does.

    Their number depends on the data, so on XLA this ends the graph. `padded_nms` does not.
    """
    if torch.jit.is_scripting():
        return torchvision.ops.nms(boxes, scores, iou_threshold)
    else:
        return _nms(boxes, scores, None, iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Run `nms` within each category of `idxs`, as `torchvision.ops.batched_nms` does."""
    if torch.jit.is_scripting():
        return torchvision.ops.batched_nms(boxes, scores, idxs, iou_threshold)
    else:
        return _nms(boxes, scores, idxs, iou_threshold)


@torch.fx.wrap
def _nms(boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float) -> Tensor:
    if torch.jit.is_tracing():  # ONNX has an op for torchvision's.
        if idxs is None:
            return torchvision.ops.nms(boxes, scores, iou_threshold)
        return torchvision.ops.batched_nms(boxes, scores, idxs, iou_threshold)
    if boxes.numel() == 0 and (scores is None or scores.numel() == 0):
        return torch.empty(0, dtype=torch.int64).to(boxes.device)
    boxes, scores = (each.dequantize() if each.is_quantized else each for each in (boxes, scores))
    idxs = torch.zeros_like(scores, dtype=torch.bool) if idxs is None else idxs
    _check_shapes(boxes, "N", scores=scores, idxs=idxs)
    valid = torch.ones_like(scores, dtype=torch.bool)
    order, keep = fetch(_survivors(boxes[None], scores[None], valid[None], idxs[None], iou_threshold))
    return order[keep].long().to(boxes.device)


def padded_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int,
    *,
    valid: Tensor | None = None,
    idxs: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Run exact NMS on a batch, with a result of fixed shape.

    boxes: [B, N, 4]. scores, valid (bool) and idxs (categories): [B, N].
    Returns the indices of the `max_output` best survivors, best first, and which of them are real:
    [B, max_output] int64 and bool. A padded slot holds index 0.
    """
    valid = torch.ones_like(scores, dtype=torch.bool) if valid is None else valid
    idxs = torch.zeros_like(valid) if idxs is None else idxs
    _check_shapes(boxes, "B, N", scores=scores, valid=valid, idxs=idxs)
    if max_output < 0:
        raise InputError(f"max_output is {max_output}. Pass the number of results to keep, 0 or more.")
    if 0 in (*scores.shape, max_output):
        return valid.new_zeros(len(boxes), max_output, dtype=torch.int64), valid.new_zeros(len(boxes), max_output)

    order, keep = _survivors(boxes, scores, valid, idxs, iou_threshold)
    kept, rank = top_k(keep.float(), max_output)
    kept = kept > constant(0, kept)
    padding = (0, max_output - kept.shape[1])
    return F.pad(torch.where(kept, take(order, rank), 0), padding).long(), F.pad(kept, padding)


def _survivors(boxes: Tensor, scores: Tensor, valid: Tensor, idxs: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Return the boxes in order of score, and which of them are kept."""
    boxes = boxes.detach().to(torch.promote_types(boxes.dtype, torch.float32))
    # XLA's sort would rank -0.0 below 0.0.
    scores = scores.detach()
    order = top_k(torch.where(scores == constant(0, scores), 0, scores), scores.shape[1])[1]
    return order, nms_keep(take(boxes, order), take(valid, order), take(idxs, order), float(threshold))


def _check_shapes(boxes: Tensor, axes: str, **per_box: Tensor) -> None:
    if boxes.dim() != axes.count(",") + 2 or boxes.shape[-1] != 4:
        raise BadShape(f"boxes has shape {list(boxes.shape)}, but must be [{axes}, 4], of x1, y1, x2, y2.")
    for name, values in per_box.items():
        if values.shape != boxes.shape[:-1]:
            raise BadShape(f"{name} has shape {list(values.shape)}, but must be {list(boxes.shape[:-1])}: one per box.")
