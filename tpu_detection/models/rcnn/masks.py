"""What the mask branch predicts for a RoI's class, and what it should predict."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection.mask_rcnn import MaskRCNNPredictor

from tpu_detection.backend import without_autocast
from tpu_detection.core.structures import INSIDE, ImageBatch, Instances
from tpu_detection.models.common.stock_checks import is_untouched
from tpu_detection.models.rcnn.masked_norm import run_head
from tpu_detection.ops.division import divide
from tpu_detection.ops.interpolation import box_bins
from tpu_detection.ops.select import pick, positions, take

_STOCK_LAYERS = [nn.ConvTranspose2d, nn.ReLU, nn.Conv2d]


def class_mask_logits(predictor: nn.Module, features: Tensor, valid: Tensor, labels: Tensor) -> Tensor:
    """Return each RoI's logits for its own label, as [N, M, M]. features: [N, C, h, w]. valid, labels: [N]."""
    if _is_stock(predictor):
        return _own_class_only(predictor, features, labels)
    return pick(run_head(predictor, features, valid).movedim(1, -1), labels[:, None, None])


def _is_stock(predictor: Any) -> bool:
    if type(predictor) is not MaskRCNNPredictor or [type(layer) for layer in predictor] != _STOCK_LAYERS:
        return False
    up, _, last = predictor
    has_biases = up.bias is not None and last.bias is not None
    shapes = up.kernel_size, up.stride, up.padding, last.kernel_size
    return has_biases and shapes == ((2, 2), (2, 2), (0, 0), (1, 1)) and is_untouched(predictor)


def _own_class_only(predictor: MaskRCNNPredictor, features: Tensor, labels: Tensor) -> Tensor:
    """Run torchvision's predictor for each RoI's own class only.

    Its upsampling is four 1x1 convolutions, one for each corner of a cell. Each is reduced to the RoI's class as it
    is made, so only one channel is ever interleaved.
    """
    up, _, last = predictor
    is_own = (labels[:, None] == positions(last.out_channels, labels)).to(last.weight.dtype)
    own_weight = (is_own @ last.weight.flatten(1)).float()[:, :, None, None]
    corners = [
        (F.relu(F.conv2d(features, weight[:, :, None, None], up.bias)) * own_weight).sum(1)
        for weight in up.weight.permute(2, 3, 1, 0).flatten(0, 1)
    ]
    count, _, height, width = features.shape
    logits = torch.stack(corners).view(2, 2, count, height, width).permute(2, 3, 0, 4, 1)
    return logits.reshape(count, 2 * height, 2 * width) + pick(last.bias, labels)[:, None, None]


def mask_targets(images: ImageBatch, gt: Instances, matches: Tensor, boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """Pool each box [B, R, 4] from the mask of the object in slot `matches`. Returns [B, R, *size] in 0..1."""
    assert gt.masks is not None
    height, width = gt.masks.shape[2:]
    extent = images.sizes.flip(1).float()[:, None]  # [B, 1, 2] of x and y
    if gt.mask_windows is not None:
        low, high = take(gt.mask_windows, matches).split(2, dim=-1)
        raster = boxes.new_tensor([width, height])
        scale = divide(raster, high - low)
        # Both grids put a pixel's centre on a whole number, half a pixel inside the window's edge.
        shift = (0.5 - low) * scale - 0.5
        boxes = boxes * scale.repeat(1, 1, 2) + shift.repeat(1, 1, 2)
        extent = torch.minimum((extent - low) * scale, raster)

    rows, columns = box_bins(boxes, extent[..., 1], extent[..., 0], size, samples=-1, aligned=False)
    with without_autocast(boxes.device):
        lines = rows.weights(positions(height, boxes)) @ take(gt.masks, matches).float()
        return lines @ columns.weights(positions(width, boxes)).transpose(2, 3) / INSIDE
