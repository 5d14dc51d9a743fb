"""The anchors and the detections of RetinaNet and FCOS."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

import torch
from torch import Tensor
from torchvision.models.detection.anchor_utils import AnchorGenerator

from tpu_detection.backend import constant
from tpu_detection.core.specs import OutputSpec
from tpu_detection.core.step_parts import step_part
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.models.common.anchors import anchor_grids
from tpu_detection.models.common.detections import best_detections
from tpu_detection.models.common.one_stage import OneStageDetector
from tpu_detection.models.common.stock_checks import require_stock, skipped_code
from tpu_detection.ops.boxes import clip_boxes
from tpu_detection.ops.division import floor_divide
from tpu_detection.ops.select import take
from tpu_detection.ops.top_k import top_k

_ANCHOR_STEPS = ("forward", "grid_anchors")


class DenseDetector(OneStageDetector):
    """Each class has a sigmoid of its own, so label 0 is a class too, as in torchvision."""

    anchor_generator: AnchorGenerator
    class_layers: ClassVar = {"head.classification_head.cls_logits": 1}

    @property
    def outputs(self) -> OutputSpec:  # type: ignore[override]
        classes = getattr(self.head.classification_head, "num_classes", None)
        return OutputSpec(classes, self.detections_per_img, predicts_label_zero=True)

    def detect(self, images: ImageBatch) -> Instances:
        outputs, anchors, level_sizes = self.predictions(images)
        with step_part("proposals"):
            outputs = outputs | {"anchors": anchors.expand(len(images.sizes), -1, -1)}
            levels = zip(*(each.split(level_sizes, 1) for each in outputs.values()), strict=True)
            candidates = [self._candidates(dict(zip(outputs, level, strict=True))) for level in levels]
            boxes, labels, scores = (torch.cat(each, 1) for each in zip(*candidates, strict=True))
        with step_part("nms"):
            valid = scores > constant(self.score_thresh, scores)
            found = Instances(clip_boxes(boxes, images.sizes), valid, labels, scores)
            return best_detections(found, self.nms_thresh, self.detections_per_img)

    def check_parts(self) -> None:
        super().check_parts()
        require_stock("anchor_generator", self.anchor_generator, AnchorGenerator, _ANCHOR_STEPS)

    def ignored_changes(self) -> Iterator[str]:
        yield from super().ignored_changes()
        yield from skipped_code(
            "anchor_generator", self.anchor_generator, AnchorGenerator, _ANCHOR_STEPS, is_called=False
        )

    def _candidates(self, level: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the boxes, labels and scores of a level's best pairs of anchor and class.

        The k best pairs belong to the k anchors with the best top class, so the other anchors' millions of scores
        are never ranked.
        """
        logits, count = level["cls_logits"], self.topk_candidates
        best = top_k(self._scores(logits.amax(2, keepdim=True), level)[..., 0].detach(), count)[1]
        level = {name: take(each, best) for name, each in level.items()}
        scores = self._scores(level["cls_logits"], level).flatten(1)
        pair = top_k(scores.detach(), count)[1]
        anchor = floor_divide(pair, logits.shape[2])
        boxes = self._decode(level["bbox_regression"].float(), level["anchors"])
        return take(boxes, anchor), pair - anchor * logits.shape[2], take(scores, pair)

    def _anchors(self, images: ImageBatch, maps: list[Tensor]) -> tuple[Tensor, list[int]]:
        grids = anchor_grids(self.anchor_generator, maps, (images.pixels.shape[2], images.pixels.shape[3]))
        return torch.cat([grid.table() for grid in grids]), [grid.total for grid in grids]

    def _scores(self, logits: Tensor, outputs: Mapping[str, Tensor]) -> Tensor:
        """Return float32 scores that rise with `logits`."""
        raise NotImplementedError

    def _decode(self, deltas: Tensor, anchors: Tensor) -> Tensor:
        raise NotImplementedError
