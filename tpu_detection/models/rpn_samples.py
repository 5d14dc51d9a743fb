"""The RPN head's predictions for a few chosen anchors."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tpu_detection.models.anchors import AnchorGrid
from tpu_detection.ops.select import pick, take


def predictions_at(predictions: Tensor, grid: AnchorGrid, index: Tensor) -> Tensor:
    """predictions: [B, A * V, H, W], V values for each anchor. index: [B, R]. Returns [B, R, V]."""
    shape, row, column = grid.locate(index)
    cells = take(predictions.flatten(2).transpose(1, 2), row * grid.width + column)
    return _of_shape(cells, shape, len(grid.shapes))


def sampled_predictions(
    head: nn.Module,
    grids: Sequence[AnchorGrid],
    levels: Sequence[tuple[Tensor, Tensor]],
    maps: Sequence[Tensor],
    logits: Sequence[Tensor],
    deltas: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    """The logits [B, R] and deltas [B, R, 4] of the anchors in `levels`, as `split_by_level` gives them."""

    def collect(predictions: Sequence[Tensor]) -> Tensor:
        parts = zip(predictions, grids, levels, strict=True)
        return torch.stack(
            [torch.where(on[..., None], predictions_at(each, grid, at), 0) for each, grid, (on, at) in parts]
        ).sum(0)

    return collect(logits)[..., 0], collect(deltas)


def _of_shape(cells: Tensor, shape: Tensor, shapes: int) -> Tensor:
    """cells: [B, R, A * V]. shape: [B, R]. Returns [B, R, V]."""
    return pick(cells.unflatten(2, (shapes, -1)).transpose(2, 3), shape[..., None])
