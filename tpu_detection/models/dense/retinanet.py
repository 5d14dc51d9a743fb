"""RetinaNet."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torchvision.models.detection import _utils, retinanet

from tpu_detection.core.step_parts import step_part
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.errors import InputError
from tpu_detection.models.common.losses import focal_loss, iou_loss, smooth_l1
from tpu_detection.models.common.matcher import Matcher, closest_object, matched_objects
from tpu_detection.models.common.one_stage import check_anchor_count, require_stock_coder, static_coder
from tpu_detection.models.common.stock_checks import patched_functions, require_stock, skipped_code
from tpu_detection.models.dense.base import DenseDetector
from tpu_detection.models.eager_rewrites import may_take_shortcuts
from tpu_detection.models.rcnn.masked_norm import uses_batch_statistics

_HEADS = {
    "head": retinanet.RetinaNetHead,
    "head.classification_head": retinanet.RetinaNetClassificationHead,
    "head.regression_head": retinanet.RetinaNetRegressionHead,
}
_BOX_LOSSES = ("l1", "smooth_l1", "giou", "diou", "ciou")


class RetinaNet(DenseDetector, retinanet.RetinaNet):
    """RetinaNet, with the arguments of `torchvision.models.detection.RetinaNet`."""

    stock_class = retinanet.RetinaNet
    proposal_matcher: _utils.Matcher

    def losses(self, images: ImageBatch, targets: Instances) -> dict[str, Tensor]:
        head = self.get_submodule("head.regression_head")
        if may_take_shortcuts(self, images.pixels.device) and not uses_batch_statistics(head):
            maps = self._feature_maps(images)
            anchors, level_sizes = self._anchors(images, maps)
            logits = self.get_submodule("head.classification_head")(maps)
            check_anchor_count(logits, anchors)
            positive, negative, boxes, labels = self._match(targets, anchors)
            outputs = {"cls_logits": logits, "bbox_regression": _regress(head, maps, positive.split(level_sizes, 1))}
        else:
            outputs, anchors, _ = self.predictions(images)
            positive, negative, boxes, labels = self._match(targets, anchors)
        with step_part("losses"):
            count = positive.float().sum(1).clamp(min=1)

            def mean_over_images(losses: Tensor, counted: Tensor) -> Tensor:
                return (torch.where(counted, losses, 0).sum(1) / count).mean()

            deltas = torch.where(positive[..., None], outputs["bbox_regression"].float(), 0)
            return {
                "classification": mean_over_images(
                    focal_loss(outputs["cls_logits"], labels, positive), positive | negative
                ),
                "bbox_regression": mean_over_images(self._box_losses(deltas, anchors[None], boxes), positive),
            }

    def check_parts(self) -> None:
        super().check_parts()
        for name, stock in _HEADS.items():
            require_stock(name, self.get_submodule(name), stock, ("compute_loss",))
        require_stock(
            "proposal_matcher", self.proposal_matcher, _utils.Matcher, ("__call__", "set_low_quality_matches_")
        )
        head = self.get_submodule("head.regression_head")
        require_stock_coder("box_coder", self.box_coder)
        require_stock_coder("head.regression_head.box_coder", head.box_coder)
        if head._loss_type not in _BOX_LOSSES:
            raise InputError(f"head.regression_head._loss_type is {head._loss_type!r}. Use one of {_BOX_LOSSES}.")

    def ignored_changes(self) -> Iterator[str]:
        yield from super().ignored_changes()
        for name, stock in _HEADS.items():
            yield from skipped_code(name, None, stock, ("compute_loss",))
        yield from patched_functions(retinanet, "sigmoid_focal_loss", "_box_loss")
        yield from patched_functions(
            _utils, "generalized_box_iou_loss", "distance_box_iou_loss", "complete_box_iou_loss"
        )

    def _match(self, targets: Instances, anchors: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return which anchors are positive and which negative, and the box and label of each one's object."""
        with step_part("matching"):
            stock, anchors = self.proposal_matcher, anchors[None]
            matcher = Matcher(stock.high_threshold, stock.low_threshold, stock.allow_low_quality_matches)
            positive, negative = matcher(targets, [anchors[:, None].unbind(-1)])
            return positive, negative, *matched_objects(targets, closest_object(targets, anchors))

    def _box_losses(self, deltas: Tensor, anchors: Tensor, boxes: Tensor) -> Tensor:
        head = self.get_submodule("head.regression_head")
        coder, kind = static_coder(head.box_coder), str(head._loss_type)
        if kind not in ("l1", "smooth_l1"):
            return iou_loss(coder.decode(deltas, anchors), boxes, kind)
        difference = deltas - coder.encode(boxes, anchors)
        return (difference.abs() if kind == "l1" else smooth_l1(difference, 1.0)).sum(2)

    def _scores(self, logits: Tensor, outputs: Mapping[str, Tensor]) -> Tensor:
        return logits.float().sigmoid()

    def _decode(self, deltas: Tensor, anchors: Tensor) -> Tensor:
        return static_coder(self.box_coder).decode(deltas, anchors)


def _regress(head: nn.Module, maps: Sequence[Tensor], positives: Sequence[Tensor]) -> Tensor:
    """Run the regression head only on the feature maps of each image that hold a positive anchor, and give 0 elsewhere.

    The finest map has three quarters of the cells, and only small objects need it.
    """
    deltas = []
    for features, positive in zip(maps, positives, strict=True):
        needed = positive.any(1)
        needed[0] |= features is maps[-1]  # Every weight needs a gradient, for the other processes to add theirs to.
        deltas.append(torch.zeros(*positive.shape, 4, device=positive.device))
        if len(images := needed.nonzero()[:, 0]):
            deltas[-1] = deltas[-1].index_copy(0, images, head([features.index_select(0, images)]).float())
    return torch.cat(deltas, 1)
