"""Box geometry. All of it is elementwise: a TPU would round a matmul's operands to bf16."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tpu_detection.backend import constant
from tpu_detection.ops.division import divide

Corners = Sequence[Tensor]
"""x1, y1, x2 and y2 as four tensors that broadcast together."""


def area(boxes: Corners) -> Tensor:
    x1, y1, x2, y2 = boxes
    # The clamp keeps the product out of a fused multiply-add, whose rounding would break ties between IoUs.
    return ((x2 - x1) * (y2 - y1)).clamp(min=0)


def iou(a: Corners, b: Corners) -> Tensor:
    width = (torch.minimum(a[2], b[2]) - torch.maximum(a[0], b[0])).clamp(min=0)
    height = (torch.minimum(a[3], b[3]) - torch.maximum(a[1], b[1])).clamp(min=0)
    shared = (width * height).clamp(min=0)
    return divide(shared, area(a) + area(b) - shared)


def pairwise_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the IoU [B, G, N] of each of a [B, G, 4] with each of b [B, N, 4]."""
    return iou(a[:, :, None].unbind(-1), b[:, None].unbind(-1))


def clip_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip boxes [B, N, 4] to their images, whose heights and widths are sizes [B, 2]."""
    height, width = sizes.to(boxes.dtype).unbind(-1)
    return torch.minimum(boxes.clamp(min=0), torch.stack([width, height, width, height], -1)[:, None])


def has_sides(boxes: Tensor, least: float) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.minimum(x2 - x1, y2 - y1) >= constant(least, boxes)


def fill_padding(boxes: Tensor, valid: Tensor) -> Tensor:
    """Put a unit box in every padded slot. Masking a NaN after the arithmetic would still poison gradients."""
    return torch.where(valid[..., None], boxes, boxes.new_tensor([0.0, 0.0, 1.0, 1.0]))
