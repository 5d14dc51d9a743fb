"""Padded batches: a fixed number of slots, and a `valid` mask that says which ones are real.

Shape legend, used throughout the package:

    B images    C channels    H, W canvas or feature size    K keypoints
    G ground-truth slots      N boxes or anchors             R RoIs         D detections

Boxes are float32 (x1, y1, x2, y2) in canvas pixels. A padded slot may hold anything, even NaN.
"""

from typing import NamedTuple

import torch
from torch import Tensor

INSIDE = 255
"""A ground-truth mask's value inside the object."""


class ImageBatch(NamedTuple):
    """Resized images, each in the top left corner of a shared canvas."""

    pixels: Tensor
    """[B, C, H, W], uint8 in 0..255 or float in 0..1, not normalised."""
    sizes: Tensor
    """[B, 2] int32: each image's height and width."""

    def to(self, device: torch.device | str) -> "ImageBatch":
        return ImageBatch(self.pixels.to(device), self.sizes.to(device))


class Instances(NamedTuple):
    """Ground truth, proposals or detections, in N slots for each image."""

    boxes: Tensor
    """[B, N, 4]."""
    valid: Tensor
    """[B, N] bool."""
    labels: Tensor | None = None
    """[B, N] int32. 0 is the background."""
    scores: Tensor | None = None
    """[B, N]."""
    masks: Tensor | None = None
    """[B, N, h, w]. Ground truth: uint8 coverage, where 255 is inside. Detections: probabilities in the box, or logits
    in `mask_windows` if there are any."""
    mask_windows: Tensor | None = None
    """[B, N, 4]: the part of the canvas that each mask covers. Without it, ground truth covers the whole canvas."""
    keypoints: Tensor | None = None
    """Ground truth: [B, N, K, 3] of x, y and visibility. Detections: [B, N, K, h, w] heatmaps in the box."""

    def to(self, device: torch.device | str) -> "Instances":
        return Instances._make(None if field is None else field.to(device) for field in self)
