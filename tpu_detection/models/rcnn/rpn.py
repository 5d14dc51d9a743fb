"""The region proposal network, with a fixed number of proposals."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.detection import rpn

from tpu_detection.backend import constant
from tpu_detection.core.step_parts import step_part
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.errors import InputError
from tpu_detection.models.common.anchors import AnchorGrid, anchor_grids, on_own_level
from tpu_detection.models.common.box_coder import BoxCoder
from tpu_detection.models.common.losses import binary_loss, box_loss
from tpu_detection.models.common.matcher import Matcher, closest_object
from tpu_detection.models.rcnn.part_checks import require_padded
from tpu_detection.models.rcnn.rpn_patches import (
    dense_predictions,
    gather_predictions,
    patches_pay,
    predictions_at,
    recompute_predictions,
)
from tpu_detection.models.rcnn.sampler import Sampler
from tpu_detection.ops.boxes import clip_boxes, fill_padding, has_sides
from tpu_detection.ops.plane import Plane
from tpu_detection.ops.pyramid import Pyramid
from tpu_detection.ops.select import take
from tpu_detection.ops.suppression import nms_keep
from tpu_detection.ops.top_k import top_k


class RegionProposalNetwork(rpn.RegionProposalNetwork):
    """torchvision's settings and weights, with a static forward pass."""

    box_coder: BoxCoder
    proposal_matcher: Matcher
    fg_bg_sampler: Sampler

    def forward(
        self, images: ImageBatch, features: Pyramid, gt: Instances | None = None, **stock: object
    ) -> tuple[Instances, dict[str, Tensor]]:
        require_padded("rpn", images, stock)
        maps = list(features.maps.values())
        grids = anchor_grids(self.anchor_generator, maps, (images.pixels.shape[2], images.pixels.shape[3]))
        with step_part("rpn"):
            logits, deltas = dense_predictions(self.head, maps)
        _check_head(grids, logits)
        with step_part("proposals"), torch.no_grad():
            proposals = self._propose(grids, logits, deltas, images.sizes)
        return proposals, {} if gt is None else self._losses(grids, features.plane, logits, deltas, gt)

    def _propose(
        self, grids: Sequence[AnchorGrid], logits: Sequence[Tensor], deltas: Sequence[Tensor], sizes: Tensor
    ) -> Instances:
        slots = min(self.pre_nms_top_n(), max(grid.total for grid in grids))
        level_boxes, level_scores = [], []
        for grid, level_logits, level_deltas in zip(grids, logits, deltas, strict=True):
            best, index = top_k(level_logits.flatten(1).float(), self.pre_nms_top_n())
            boxes = self.box_coder.decode(predictions_at(level_deltas, grid, index, 4), grid.boxes(index))
            level_boxes.append(F.pad(boxes, (0, 0, 0, slots - index.shape[1])))
            level_scores.append(F.pad(best.sigmoid(), (0, slots - index.shape[1]), value=-math.inf))

        boxes, scores = clip_boxes(torch.cat(level_boxes, 1), sizes), torch.cat(level_scores, 1)
        valid = has_sides(boxes, self.min_size) & (scores >= constant(self.score_thresh, scores))
        with step_part("nms"):
            rows = valid.view(-1, slots)  # a row for each level of each image
            keep = nms_keep(boxes.view(-1, slots, 4), rows, torch.zeros_like(rows), self.nms_thresh)
        scores, index = top_k(torch.where(keep.view_as(valid), scores, -1.0), self.post_nms_top_n())
        valid = scores >= constant(0, scores)
        return Instances(fill_padding(take(boxes, index), valid), valid, scores=scores)

    def _losses(
        self,
        grids: Sequence[AnchorGrid],
        plane: Plane,
        logits: Sequence[Tensor],
        deltas: Sequence[Tensor],
        gt: Instances,
    ) -> dict[str, Tensor]:
        with step_part("matching"):
            samples = self.fg_bg_sampler(*self.proposal_matcher(gt, [grid.corners() for grid in grids]))
            anchors = on_own_level(grids, samples.index, lambda level, at: grids[level].boxes(at))
            targets = self.box_coder.encode(take(gt.boxes, closest_object(gt, anchors)), anchors)
        with step_part("rpn"):
            if patches_pay(self.head, grids, samples.index.shape[1]):
                sampled_logits, sampled_deltas = recompute_predictions(self.head, plane, grids, samples.index)
            else:
                sampled_logits = gather_predictions(logits, grids, samples.index, 1)
                sampled_deltas = gather_predictions(deltas, grids, samples.index, 4)
        with step_part("losses"):
            return {
                "loss_objectness": binary_loss(sampled_logits[..., 0], samples.positive, samples.valid),
                "loss_rpn_box_reg": box_loss(sampled_deltas, targets, samples.positive, samples.valid),
            }


def _check_head(grids: Sequence[AnchorGrid], logits: Sequence[Tensor]) -> None:
    for grid, level in zip(grids, logits, strict=True):
        if level.shape[1] != len(grid.shapes):
            raise InputError(
                f"rpn.head predicts {level.shape[1]} anchors per cell, but rpn.anchor_generator makes "
                f"{len(grid.shapes)}. Set rpn.head = RPNHead(channels, {len(grid.shapes)})."
            )
