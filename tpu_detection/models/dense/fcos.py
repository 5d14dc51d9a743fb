"""FCOS. Its anchors are only points, with a size that sets each level's scale."""

import math
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.detection import _utils, fcos

from tpu_detection.backend import constant
from tpu_detection.backend.peers import batch_count
from tpu_detection.core.step_parts import step_part
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.models.common.losses import focal_loss, iou_loss
from tpu_detection.models.common.matcher import matched_objects
from tpu_detection.models.common.stock_checks import patched_functions, require_stock, skipped_code
from tpu_detection.models.dense.base import DenseDetector
from tpu_detection.ops.boxes import area
from tpu_detection.ops.select import positions

_REACH = (4, 8)
"""A level takes the objects whose farthest edge is this many of its anchor sizes away."""
_NORM_GROUPS = 32
_LARGEST_AREA = 1e8
"""torchvision ranks objects by this number minus their area, in float32, so areas within 8 square pixels can tie."""


class FCOS(DenseDetector, fcos.FCOS):
    """FCOS, with the arguments of `torchvision.models.detection.FCOS`."""

    stock_class = fcos.FCOS
    center_sampling_radius: float

    def losses(self, images: ImageBatch, targets: Instances) -> dict[str, Tensor]:
        outputs, anchors, level_sizes = self.predictions(images)
        with step_part("matching"):
            positive, slots = self._match(targets, anchors, level_sizes)
            boxes, labels = matched_objects(targets, slots)
            boxes = torch.where(positive[..., None], boxes, anchors)  # A point outside its box would give NaN.
        with step_part("losses"):
            count = batch_count(positive)
            predicted = _decode(self.head.box_coder, outputs["bbox_regression"].float(), anchors)
            logits, wanted = outputs["bbox_ctrness"][..., 0].float(), _centerness(boxes, anchors)
            centerness = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
            return {
                "classification": focal_loss(outputs["cls_logits"], labels, positive).sum() / count,
                "bbox_regression": torch.where(positive, iou_loss(predicted, boxes, "giou"), 0).sum() / count,
                "bbox_ctrness": torch.where(positive, centerness, 0).sum() / count,
            }

    def check_parts(self) -> None:
        super().check_parts()
        require_stock("head", self.head, fcos.FCOSHead, ("compute_loss",))
        for name, coder in ("box_coder", self.box_coder), ("head.box_coder", self.head.box_coder):
            require_stock(name, coder, _utils.BoxLinearCoder, ("encode", "decode"))

    def ignored_changes(self) -> Iterator[str]:
        yield from super().ignored_changes()
        yield from skipped_code("head", None, fcos.FCOSHead, ("compute_loss",))
        yield from skipped_code("box_coder", None, _utils.BoxLinearCoder, ("encode", "decode"))
        yield from patched_functions(fcos, "sigmoid_focal_loss", "generalized_box_iou_loss")

    def _head_outputs(self, maps: list[Tensor]) -> dict[str, Tensor]:
        if maps[-1].numel() > _NORM_GROUPS:
            return self.head(maps)
        # torch's group norm refuses a batch with one value in each group.
        return {name: both[:1] for name, both in self.head([torch.cat([each, each]) for each in maps]).items()}

    def _match(self, gt: Instances, anchors: Tensor, level_sizes: list[int]) -> tuple[Tensor, Tensor]:
        """Return which points are positive, and the slot of the smallest object that each suits: [B, N] both."""
        (x, y), size = _centers(anchors).unbind(-1), anchors[:, 2] - anchors[:, 0]
        place = positions(len(anchors), anchors)
        least = torch.where(place < constant(level_sizes[0], place), 0, _REACH[0] * size)
        most = torch.where(place < constant(sum(level_sizes[:-1]), place), _REACH[1] * size, math.inf)

        corners = x1, y1, x2, y2 = gt.boxes[:, :, None].unbind(-1)
        off_center = torch.maximum((x - (x1 + x2) * 0.5).abs(), (y - (y1 + y2) * 0.5).abs())
        nearest = torch.minimum(torch.minimum(x - x1, x2 - x), torch.minimum(y - y1, y2 - y))
        farthest = torch.maximum(torch.maximum(x - x1, x2 - x), torch.maximum(y - y1, y2 - y))
        suits = gt.valid[..., None] & (off_center < self.center_sampling_radius * size)
        suits = suits & (nearest > constant(0, nearest)) & (farthest > least) & (farthest < most)  # [B, G, N]
        rank = torch.where(suits, constant(_LARGEST_AREA, x) - area(corners), 0)
        return rank.amax(1) > constant(0, rank), rank.argmax(1).int()

    def _scores(self, logits: Tensor, outputs: Mapping[str, Tensor]) -> Tensor:
        return (logits.float().sigmoid() * outputs["bbox_ctrness"].float().sigmoid()).sqrt()

    def _decode(self, deltas: Tensor, anchors: Tensor) -> Tensor:
        return _decode(self.box_coder, deltas, anchors)


def _decode(coder: _utils.BoxLinearCoder, distances: Tensor, anchors: Tensor) -> Tensor:
    """Return the boxes whose left, top, right and bottom edges lie at `distances` from the anchors' centres."""
    scale = anchors[..., 2:] - anchors[..., :2] if coder.normalize_by_size else 1
    before, after = distances.split(2, -1)
    return torch.cat([_centers(anchors) - before * scale, _centers(anchors) + after * scale], -1)


def _centerness(boxes: Tensor, anchors: Tensor) -> Tensor:
    before, after = _centers(anchors) - boxes[..., :2], boxes[..., 2:] - _centers(anchors)
    across, down = (torch.minimum(before, after) / torch.maximum(before, after)).unbind(-1)
    return (across * down).sqrt()


def _centers(anchors: Tensor) -> Tensor:
    return (anchors[..., :2] + anchors[..., 2:]) * 0.5
