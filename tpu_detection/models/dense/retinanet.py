"""RetinaNet."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torchvision.models.detection import _utils, retinanet

from tpu_detection.core.step_parts import step_part
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.errors import InputError
from tpu_detection.models.common.losses import focal_loss, iou_loss, smooth_l1
from tpu_detection.models.common.matcher import Matcher, closest_object, matched_objects
from tpu_detection.models.common.one_stage import require_stock_coder, static_coder
from tpu_detection.models.common.stock_checks import patched_functions, require_stock, skipped_code
from tpu_detection.models.dense.base import DenseDetector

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
        outputs, anchors, _ = self.predictions(images)
        with step_part("matching"):
            stock, anchors = self.proposal_matcher, anchors[None]
            matcher = Matcher(stock.high_threshold, stock.low_threshold, stock.allow_low_quality_matches)
            positive, negative = matcher(targets, [anchors[:, None].unbind(-1)])
            boxes, labels = matched_objects(targets, closest_object(targets, anchors))
        with step_part("losses"):
            count = positive.float().sum(1).clamp(min=1)

            def mean_over_images(losses: Tensor, counted: Tensor) -> Tensor:
                return (torch.where(counted, losses, 0).sum(1) / count).mean()

            deltas = torch.where(positive[..., None], outputs["bbox_regression"].float(), 0)
            return {
                "classification": mean_over_images(
                    focal_loss(outputs["cls_logits"], labels, positive), positive | negative
                ),
                "bbox_regression": mean_over_images(self._box_losses(deltas, anchors, boxes), positive),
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
