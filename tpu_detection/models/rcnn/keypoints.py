"""Keypoints as cells of a RoI's heatmap."""

import torch
from torch import Tensor

from tpu_detection.backend import constant
from tpu_detection.ops.division import divide


def keypoint_targets(keypoints: Tensor, boxes: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return each keypoint's flat cell and whether it counts. keypoints: [B, R, K, 3]. boxes: [B, R, 4]."""
    low, high = boxes[:, :, None].split(2, dim=-1)
    point, visibility = keypoints[..., :2], keypoints[..., 2]
    cells = boxes.new_tensor([size[1], size[0]])
    # Multiplying by the reciprocal rounds as torchvision does, which matters for a keypoint on a cell's edge.
    cell = ((point - low) * (divide(constant(1, low), high - low) * cells)).floor()
    cell = torch.where(point == high, cells - 1, cell)
    zero = constant(0, cell)
    counts = ((cell >= zero) & (cell < cells)).all(-1) & (visibility > zero)
    return torch.where(counts, cell[..., 1] * size[1] + cell[..., 0], 0).int(), counts
