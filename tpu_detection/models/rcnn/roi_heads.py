"""The box, mask and keypoint heads, on a fixed number of RoIs."""

from functools import partial

import torch
from torch import Tensor
from torchvision.models.detection import roi_heads

from tpu_detection.backend import constant
from tpu_detection.backend.peers import batch_count
from tpu_detection.core.step_parts import step_part
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.models.common.box_coder import BoxCoder
from tpu_detection.models.common.detections import best_detections
from tpu_detection.models.common.losses import binary_losses, box_loss, class_loss, class_losses
from tpu_detection.models.common.matcher import Matcher, closest_object
from tpu_detection.models.rcnn.keypoints import keypoint_targets
from tpu_detection.models.rcnn.masked_norm import run_head
from tpu_detection.models.rcnn.masks import class_mask_logits, mask_targets
from tpu_detection.models.rcnn.part_checks import require_padded
from tpu_detection.models.rcnn.sampler import Sampler
from tpu_detection.models.rcnn.scene import Scene, first_slots
from tpu_detection.ops.boxes import clip_boxes, fill_padding, has_sides
from tpu_detection.ops.pyramid import Pyramid
from tpu_detection.ops.select import pick, positions, take

LEAST_DETECTION_SIDE = 1e-2


class RoIHeads(roi_heads.RoIHeads):
    """torchvision's settings and weights, with a static forward pass."""

    box_coder: BoxCoder
    proposal_matcher: Matcher
    fg_bg_sampler: Sampler

    def forward(
        self,
        images: ImageBatch | None = None,
        features: Pyramid | None = None,
        proposals: Instances | None = None,
        gt: Instances | None = None,
        head_slots: int | None = None,
        boxes_only: bool = False,
        **stock: object,
    ) -> dict[str, Tensor] | Instances:
        """Return the losses if there is ground truth, and otherwise the detections."""
        require_padded("roi_heads", images, stock)
        assert images is not None and features is not None and proposals is not None
        scene = Scene(images, features)
        proposals = proposals._replace(boxes=fill_padding(proposals.boxes, proposals.valid))
        if gt is not None:
            return self._losses(scene, proposals, gt, head_slots)
        logits, deltas = self._box_predictions(scene, proposals)
        with step_part("nms"):
            found = self._best_candidates(logits, deltas, proposals, scene.images.sizes)
        masks, heatmaps = (None, None) if boxes_only else self.masks_and_heatmaps(scene, found)
        # torch.compile cannot return the result of `_replace`.
        return Instances(found.boxes, found.valid, found.labels, found.scores, masks=masks, keypoints=heatmaps)

    def masks_and_heatmaps(self, scene: Scene, found: Instances) -> tuple[Tensor | None, Tensor | None]:
        masks = self._mask_logits(scene, found).float().sigmoid() if self.has_mask() else None
        return masks, self._heatmaps(scene, found).float() if self.has_keypoint() else None

    def _best_candidates(self, logits: Tensor, deltas: Tensor, proposals: Instances, sizes: Tensor) -> Instances:
        """Return the detections. Every proposal is a candidate for every class but the background."""
        scores = logits.float().softmax(-1)[:, :, 1:].transpose(1, 2)  # [B, classes - 1, R]
        boxes = self.box_coder.decode(deltas[:, :, 1:].transpose(1, 2), proposals.boxes[:, None])
        boxes = clip_boxes(boxes.flatten(1, 2), sizes)
        likely = proposals.valid[:, None] & (scores > constant(self.score_thresh, scores))
        valid = likely.flatten(1) & has_sides(boxes, LEAST_DETECTION_SIDE)
        labels = (positions(scores.shape[1], scores) + 1)[:, None].expand_as(scores).flatten(1)
        candidates = Instances(boxes, valid, labels, scores.flatten(1))
        return best_detections(candidates, self.nms_thresh, self.detections_per_img)

    def _losses(self, scene: Scene, proposals: Instances, gt: Instances, head_slots: int | None) -> dict[str, Tensor]:
        with step_part("matching"):
            rois, positive, matches = self._sample(proposals, gt)
        assert rois.labels is not None
        logits, deltas = self._box_predictions(scene, rois)
        with step_part("losses"):
            targets = self.box_coder.encode(take(gt.boxes, matches), rois.boxes)
            own_deltas = pick(deltas.transpose(2, 3), rois.labels[..., None])
            losses = {
                "loss_classifier": class_loss(logits, rois.labels, rois.valid),
                "loss_box_reg": box_loss(own_deltas, targets, positive, rois.valid),
            }

        # The sampler puts positives first, so these slots hold them all.
        first = slice(max(self.fg_bg_sampler.most_positives, 1))
        objects = Instances(rois.boxes[:, first], positive[:, first], rois.labels[:, first])
        if self.has_mask():
            losses["loss_mask"] = self._mask_loss(scene, objects, gt, matches[:, first], head_slots)
        if self.has_keypoint():
            losses["loss_keypoint"] = self._keypoint_loss(scene, objects, gt, matches[:, first], head_slots)
        return losses

    def _sample(self, proposals: Instances, gt: Instances) -> tuple[Instances, Tensor, Tensor]:
        """Return the RoIs to train on, which of them are positive, and the slot of each one's object."""
        assert gt.labels is not None
        boxes, valid = torch.cat([proposals.boxes, gt.boxes], 1), torch.cat([proposals.valid, gt.valid], 1)
        matched, negative = self.proposal_matcher(gt, [boxes[:, None].unbind(-1)])
        matches = closest_object(gt, boxes)
        labels = pick(gt.labels[:, None], matches)
        background = labels == constant(0, labels)
        samples = self.fg_bg_sampler(valid & matched & ~background, valid & (negative | matched & background))

        matches, labels = take(torch.stack([matches, labels], -1), samples.index).unbind(-1)
        boxes = fill_padding(take(boxes, samples.index), samples.valid)
        rois = Instances(boxes, samples.valid, torch.where(samples.positive, labels, 0))
        return rois, samples.positive, matches

    def _mask_loss(self, scene: Scene, objects: Instances, gt: Instances, matches: Tensor, slots: int | None) -> Tensor:
        sample = first_slots(objects, slots)
        logits = self._mask_logits(scene, sample)
        with step_part("losses"):
            size = (logits.shape[2], logits.shape[3])
            targets = mask_targets(scene.images, gt, matches[:, :slots], sample.boxes, size)
            losses = binary_losses(logits, torch.where(sample.valid[..., None, None], targets, 0))
            return _estimated_sum(losses, sample.valid, objects.valid) / batch_count(objects.valid)

    def _keypoint_loss(
        self, scene: Scene, objects: Instances, gt: Instances, matches: Tensor, slots: int | None
    ) -> Tensor:
        assert gt.keypoints is not None
        sample = first_slots(objects, slots)
        heatmaps = self._heatmaps(scene, sample)
        with step_part("losses"):
            size = (heatmaps.shape[3], heatmaps.shape[4])
            cells, visible = keypoint_targets(take(gt.keypoints, matches), objects.boxes, size)
            visible = visible & objects.valid[..., None]
            losses = torch.where(visible[:, :slots], class_losses(heatmaps.flatten(3), cells[:, :slots]), 0).sum(2)
            return _estimated_sum(losses, sample.valid, objects.valid) / batch_count(visible)

    def _box_predictions(self, scene: Scene, rois: Instances) -> tuple[Tensor, Tensor]:
        """Return logits [B, R, classes] and deltas [B, R, classes, 4]."""
        pooled = scene.pool(rois, self.box_roi_pool)
        with step_part("heads"):
            logits, deltas = self.box_predictor(run_head(self.box_head, pooled, rois.valid.flatten()))
        return logits.reshape(*rois.valid.shape, -1), deltas.reshape(*rois.valid.shape, -1, 4)

    def _mask_logits(self, scene: Scene, rois: Instances) -> Tensor:
        return scene.predict(rois, self.mask_roi_pool, self.mask_head, partial(class_mask_logits, self.mask_predictor))

    def _heatmaps(self, scene: Scene, rois: Instances) -> Tensor:
        def predictor(features: Tensor, valid: Tensor, _: Tensor) -> Tensor:
            return run_head(self.keypoint_predictor, features, valid)

        return scene.predict(rois, self.keypoint_roi_pool, self.keypoint_head, predictor)


def _estimated_sum(losses: Tensor, sampled: Tensor, positive: Tensor) -> Tensor:
    """Estimate the sum of the losses of all positive RoIs [B, R] from those [B, S] of each image's first ones.

    The sampler's order is random, so scaling an image's sum by the share that was left out makes the estimate unbiased.
    It is exact for an image whose positives all have a slot.
    """
    sums = torch.where(sampled, losses, 0).sum(1)
    return (sums * positive.float().sum(1) / sampled.float().sum(1).clamp(min=1)).sum()
