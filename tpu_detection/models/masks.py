"""What the mask branch predicts for a RoI's class, and what it should predict."""

import torch
from torch import Tensor, nn

from tpu_detection.models.norm import run_head
from tpu_detection.ops.interpolation import box_bins
from tpu_detection.ops.select import pick, positions, take
from tpu_detection.structures import ImageBatch, Instances

INSIDE = 255
"""A ground-truth mask's value inside the object."""


def class_mask_logits(predictor: nn.Module, features: Tensor, rois: Instances) -> Tensor:
    """features: [B * R, C, h, w]. Returns [B, R, M, M]: each RoI's logits for its own label."""
    assert rois.labels is not None
    logits = run_head(predictor, features, rois.valid.flatten())
    return pick(logits.movedim(1, -1), rois.labels.reshape(-1, 1, 1)).unflatten(0, rois.valid.shape)


def mask_targets(
    images: ImageBatch, gt: Instances, matches: Tensor, boxes: Tensor, size: tuple[int, int]
) -> Tensor:
    """RoIAlign of each box [B, R, 4] on the mask of the object in slot `matches`. Returns [B, R, *size] in 0..1."""
    assert gt.masks is not None
    height, width = gt.masks.shape[2:]
    extent = images.sizes.flip(1).float()[:, None]  # [B, 1, 2] of x and y
    if gt.mask_windows is not None:
        low, high = take(gt.mask_windows, matches).split(2, dim=-1)
        raster = boxes.new_tensor([width, height])
        scale = raster / (high - low)
        # Both grids put a pixel's centre on a whole number, half a pixel inside the window's edge.
        shift = (0.5 - low) * scale - 0.5
        boxes = boxes * scale.repeat(1, 1, 2) + shift.repeat(1, 1, 2)
        extent = torch.minimum((extent - low) * scale, raster)

    rows, columns = box_bins(boxes, extent[..., 1], extent[..., 0], size, samples=-1, aligned=False)
    with torch.autocast(boxes.device.type, enabled=False):
        lines = rows.weights(positions(height, boxes)) @ take(gt.masks, matches).float()
        return lines @ columns.weights(positions(width, boxes)).transpose(2, 3) / INSIDE
