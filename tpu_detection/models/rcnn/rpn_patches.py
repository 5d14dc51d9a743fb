"""The RPN head's predictions for a few chosen anchors.

The RPN's loss touches 256 of up to 268,569 anchors. Running the head again on the patches around those gives the
same gradients as a backward pass over every cell, for a small part of the work.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection.rpn import RPNHead

from tpu_detection.backend import constant
from tpu_detection.models.common.anchors import AnchorGrid, on_own_level
from tpu_detection.models.common.stock_checks import is_untouched
from tpu_detection.ops.plane import Plane
from tpu_detection.ops.select import pick, positions, take


def predictions_at(predictions: Tensor, grid: AnchorGrid, index: Tensor, values: int) -> Tensor:
    """Return the predictions [B, R, values] of the anchors at index [B, R].

    predictions: [B, C, H, W], whose last channels hold that many values for each anchor.
    """
    shape, row, column = grid.locate(index)
    cells = take(predictions.flatten(2).transpose(1, 2), row * grid.width + column)
    return _of_shape(cells[:, :, -values * len(grid.shapes) :], shape, len(grid.shapes))


def gather_predictions(
    predictions: Sequence[Tensor], grids: Sequence[AnchorGrid], index: Tensor, values: int
) -> Tensor:
    """Return `predictions_at` for an index that counts over all levels."""
    return on_own_level(grids, index, lambda level, at: predictions_at(predictions[level], grids[level], at, values))


def patches_pay(head: Any, grids: Sequence[AnchorGrid], samples: int) -> bool:
    """True if `recompute_predictions` can stand in for this head, and reads fewer cells than there are."""
    cells = sum(grid.height * grid.width for grid in grids)
    return _is_stock(head) and samples * (2 * len(head.conv) + 1) ** 2 < cells


def dense_predictions(head: Any, maps: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Return `head(maps)`. A stock head's two last layers run as one, which reads their input once.

    Its deltas then keep the logits as their first channels, since cutting those off would be a copy.
    """
    if not _is_stock(head):
        return head(maps)
    layers = head.cls_logits, head.bbox_pred
    weight, bias = torch.cat([each.weight for each in layers]), torch.cat([each.bias for each in layers])
    outputs = [F.conv2d(head.conv(each), weight, bias) for each in maps]
    return [each[:, : head.cls_logits.out_channels] for each in outputs], outputs


def recompute_predictions(
    head: RPNHead, plane: Plane, grids: Sequence[AnchorGrid], index: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the logits [B, R, 1] and deltas [B, R, 4] of the anchors at `index`, which counts over all levels."""

    def locate(level: int, at: Tensor) -> Tensor:
        return torch.stack([torch.full_like(at, level), *grids[level].locate(at)], -1)

    level, shape, row, column = on_own_level(grids, index, locate)[:, :, None, None].unbind(-1)
    top, left, height, width = plane.places_of(level)
    offsets = positions(2 * len(head.conv) + 1, index) - len(head.conv)
    y, x, zero = row + offsets[:, None], column + offsets, constant(0, index)
    if plane.transposed:
        y, x = x, y
    inside = (y >= zero) & (y < height) & (x >= zero) & (x < width)  # [B, R, side, side]
    patches = plane.at(*(torch.where(inside, each, 0).flatten(1) for each in (top + y, left + x)))
    patches = patches.view(-1, *inside.shape[2:], patches.shape[2]).permute(0, 3, 1, 2)

    inside = inside.flatten(0, 1)[:, None]
    for conv, _ in head.conv:
        # Each layer pads its own input with zeros.
        patches = F.relu(F.conv2d(torch.where(inside, patches, 0), conv.weight, conv.bias))
        inside = inside[:, :, 1:-1, 1:-1]
    logits, deltas = (layer(patches).view(*index.shape, -1) for layer in (head.cls_logits, head.bbox_pred))
    shapes = logits.shape[2]
    return _of_shape(logits, shape.flatten(1), shapes), _of_shape(deltas, shape.flatten(1), shapes)


def _of_shape(cells: Tensor, shape: Tensor, shapes: int) -> Tensor:
    """Pick the values [B, R, V] of one anchor shape in each cell. cells: [B, R, A * V]. shape: [B, R]."""
    return pick(cells.unflatten(2, (shapes, -1)).transpose(2, 3), shape[..., None])


def _is_stock(head: Any) -> bool:
    """True if this is torchvision's head, with no hooks or patches that would have to run."""
    if type(head) is not RPNHead or not is_untouched(head):
        return False
    return all(map(_is_conv_and_relu, head.conv)) and _is_conv(head.cls_logits, 1) and _is_conv(head.bbox_pred, 1)


def _is_conv_and_relu(block: nn.Module) -> bool:
    return isinstance(block, nn.Sequential) and len(block) == 2 and _is_conv(block[0], 3) and type(block[1]) is nn.ReLU


def _is_conv(layer: nn.Module, side: int) -> bool:
    plain = ((side, side), (1, 1), (side // 2, side // 2), (1, 1), 1, "zeros")
    if type(layer) is not nn.Conv2d or layer.bias is None:
        return False
    return (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode) == plain
