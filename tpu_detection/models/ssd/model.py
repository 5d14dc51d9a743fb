"""SSD."""

import math
from collections.abc import Iterator
from typing import ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torchvision.models.detection import _utils, ssd
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.image_list import ImageList

from tpu_detection.backend import constant
from tpu_detection.backend.host_tables import made_on_host
from tpu_detection.backend.peers import batch_count
from tpu_detection.core.canvas import Size
from tpu_detection.core.specs import OutputSpec
from tpu_detection.core.step_parts import step_part
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.models.common.detections import best_detections
from tpu_detection.models.common.losses import smooth_l1
from tpu_detection.models.common.matcher import matched_objects
from tpu_detection.models.common.one_stage import OneStageDetector, require_stock_coder, static_coder
from tpu_detection.models.common.stock_checks import require_stock, skipped_code
from tpu_detection.ops.boxes import clip_boxes, pairwise_iou
from tpu_detection.ops.select import pick, positions, take
from tpu_detection.ops.top_k import top_k
from tpu_detection.ops.top_mask import top_mask


class SSD(OneStageDetector, ssd.SSD):
    """SSD, with the arguments of `torchvision.models.detection.ssd.SSD`."""

    stock_class = ssd.SSD
    anchor_generator: DefaultBoxGenerator
    proposal_matcher: _utils.SSDMatcher
    neg_to_pos_ratio: float
    class_layers: ClassVar = {r"head.classification_head.module_list.\d+(\.1)?": 1}

    @property
    def outputs(self) -> OutputSpec:  # type: ignore[override]
        classes = getattr(getattr(self.head, "classification_head", None), "num_columns", None)
        return OutputSpec(classes, self.detections_per_img)

    def losses(self, images: ImageBatch, targets: Instances) -> dict[str, Tensor]:
        outputs, anchors, _ = self.predictions(images)
        with step_part("matching"):
            positive, slots = self._match(targets, anchors)
            boxes, labels = matched_objects(targets, slots)
            labels = torch.where(positive, labels, 0)
        with step_part("losses"):
            difference = outputs["bbox_regression"].float() - static_coder(self.box_coder).encode(boxes, anchors)
            box_losses = smooth_l1(torch.where(positive[..., None], difference, 0), 1.0)
            class_losses = -pick(outputs["cls_logits"].float().log_softmax(-1), labels)
            foreground = labels > constant(0, labels)
            weights = foreground.float() + self._hard_negatives(class_losses.detach(), foreground).float()
            count = batch_count(positive)
            return {
                "bbox_regression": box_losses.sum() / count,
                "classification": (class_losses * weights).sum() / count,
            }

    def detect(self, images: ImageBatch) -> Instances:
        outputs, anchors, _ = self.predictions(images)
        with step_part("proposals"):
            boxes = clip_boxes(static_coder(self.box_coder).decode(outputs["bbox_regression"], anchors), images.sizes)
            by_class = outputs["cls_logits"].float().softmax(-1)[:, :, 1:].transpose(1, 2)  # [B, classes - 1, N]
            scores, index = top_k(by_class.flatten(0, 1), self.topk_candidates)
            labels = (positions(by_class.shape[1], index) + 1)[:, None].expand(len(boxes), -1, index.shape[1])
            scores, index, labels = (each.reshape(len(boxes), -1) for each in (scores, index, labels))
        with step_part("nms"):
            found = Instances(take(boxes, index), scores > constant(self.score_thresh, scores), labels, scores)
            return best_detections(found, self.nms_thresh, self.detections_per_img)

    def check_parts(self) -> None:
        super().check_parts()
        require_stock("proposal_matcher", self.proposal_matcher, _utils.SSDMatcher, ("__call__",))
        require_stock_coder("box_coder", self.box_coder)

    def ignored_changes(self) -> Iterator[str]:
        yield from super().ignored_changes()
        yield from skipped_code("proposal_matcher", None, _utils.SSDMatcher, ("__call__",))

    def _match(self, gt: Instances, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """Return which anchors are positive, and the slot of each one's object: [B, N] both.

        Every object also claims its best anchor, however little they overlap. Of several claims the last wins.
        """
        overlaps = torch.where(gt.valid[..., None], pairwise_iou(gt.boxes, anchors[None]), -1.0)  # [B, G, N]
        claims = gt.valid[..., None] & (overlaps.argmax(2).int()[..., None] == positions(len(anchors), anchors))
        claimant = torch.where(claims, positions(claims.shape[1], claims)[:, None], -1).amax(1)
        claimed = claimant >= constant(0, claimant)
        overlapping = overlaps.amax(1) >= constant(self.proposal_matcher.high_threshold, overlaps)
        return claimed | overlapping, torch.where(claimed, claimant, overlaps.argmax(1).int())

    def _hard_negatives(self, losses: Tensor, foreground: Tensor) -> Tensor:
        """Mark the background anchors with the highest losses, `neg_to_pos_ratio` for each foreground anchor."""
        counts = (foreground.float().sum(1) * self.neg_to_pos_ratio).ceil().clamp(max=losses.shape[1])
        return top_mask(torch.where(foreground, -math.inf, losses), counts.int())

    def _anchors(self, images: ImageBatch, maps: list[Tensor]) -> tuple[Tensor, list[int]]:
        """Return the anchors and each level's count. They are made on the host, whose division is exact."""
        canvas, *sizes = (tuple(each.shape[2:]) for each in (images.pixels, *maps))
        generator = self.anchor_generator
        # The settings are passed so that torch.compile notices when they change.
        settings = f"{generator.aspect_ratios} {generator.scales} {generator.steps} {generator.clip}"
        anchors = made_on_host(images.pixels.device, _default_boxes, self._generator_key(), settings, canvas, *sizes)
        counts = zip(generator.num_anchors_per_location(), sizes, strict=True)
        return anchors, [shapes * height * width for shapes, (height, width) in counts]

    @torch.compiler.assume_constant_result
    def _generator_key(self) -> int:
        """Return a number that stands for the anchor generator, since torch 2.9 takes no module for a constant."""
        _generators[id(self.anchor_generator)] = self.anchor_generator
        return id(self.anchor_generator)


_generators: WeakValueDictionary[int, DefaultBoxGenerator] = WeakValueDictionary()


def _default_boxes(key: int, _: str, canvas: Size, *sizes: Size) -> Tensor:
    maps = [torch.empty(0, 0, *size) for size in sizes]
    return _generators[key](ImageList(torch.empty(0, 0, *canvas), [canvas]), maps)[0]
