"""The detectors. They take torchvision's constructors, settings and state dicts by subclassing its classes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection import generalized_rcnn

from tpu_detection.core.specs import OutputSpec
from tpu_detection.core.step_parts import step_part
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.models.common.drop_in import DropInDetector
from tpu_detection.models.rcnn.part_checks import check_modes, check_parts, ignored_changes, output_count
from tpu_detection.models.rcnn.part_conversion import convert_helpers, make_static, make_stock
from tpu_detection.models.rcnn.roi_heads import RoIHeads
from tpu_detection.models.rcnn.rpn import RegionProposalNetwork
from tpu_detection.ops.pyramid import Pyramid

_CONVERTED_PARTS = ("rpn", "roi_heads")
Packing = Callable[[Mapping[str, Tensor]], Pyramid]
"""Makes the pyramid that the heads pool from."""


class GeneralizedRCNN(DropInDetector, generalized_rcnn.GeneralizedRCNN):
    """Backbone, RPN and RoI heads as one graph whose shapes depend only on those of its input."""

    rpn: RegionProposalNetwork
    roi_heads: RoIHeads
    class_layers: ClassVar = {
        "roi_heads.box_predictor.cls_score": 1,
        "roi_heads.box_predictor.bbox_pred": 4,
        "roi_heads.mask_predictor.mask_fcn_logits": 1,
    }

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, make_static(name, value) if name in _CONVERTED_PARTS else value)

    @property
    def outputs(self) -> OutputSpec:  # type: ignore[override]
        heads = self.roi_heads
        counts = output_count(heads.box_predictor, "cls_score"), output_count(heads.mask_predictor, "mask_fcn_logits")
        known = [count for count in counts if count]
        keypoints = output_count(heads.keypoint_predictor, "kps_score_lowres") or 0
        return OutputSpec(
            num_classes=min(known) if known else None,
            max_detections=heads.detections_per_img,
            masks=heads.has_mask(),
            num_keypoints=keypoints if heads.has_keypoint() else None,
        )

    @property
    def score_threshold(self) -> float:
        return self.roi_heads.score_thresh

    @score_threshold.setter
    def score_threshold(self, value: float) -> None:
        self.roi_heads.score_thresh = value

    def most_positives(self) -> int:
        return self.roi_heads.fg_bg_sampler.most_positives

    def losses(self, images: ImageBatch, targets: Instances) -> dict[str, Tensor]:
        """Return the losses of the RPN and the RoI heads. As in torchvision, a part in eval mode gives none."""
        features = self._features(images)
        proposals, rpn_losses = self.rpn(images, features, targets if self.rpn.training else None)
        if not self.roi_heads.training:
            return rpn_losses
        return self.roi_heads(images, features, proposals, targets, self.head_slots) | rpn_losses

    def detect(self, images: ImageBatch) -> Instances:
        features = self._features(images)
        return self.roi_heads(images, features, self.rpn(images, features, None)[0], None)

    def check_changes(self) -> None:
        super().check_changes()
        check_modes(self)

    def check_parts(self) -> None:
        super().check_parts()
        for name in _CONVERTED_PARTS:
            convert_helpers(name, self.get_submodule(name))
        check_parts(self)

    def ignored_changes(self) -> Iterator[str]:
        yield from super().ignored_changes()
        yield from ignored_changes(self)

    def convert_parts(self) -> None:
        for name in _CONVERTED_PARTS:
            setattr(self, name, self.get_submodule(name))  # Assigning is what converts them.

    def restore_parts(self, stock: nn.Module) -> None:
        for name in _CONVERTED_PARTS:
            setattr(stock, name, make_stock(name, stock.get_submodule(name)))

    def _features(self, images: ImageBatch, pack: Packing = Pyramid.for_heads) -> Pyramid:
        with step_part("backbone"):
            maps = self.backbone(self.normalize(images))
        with step_part("pooling"):
            return pack({"0": maps} if isinstance(maps, Tensor) else maps)


class FasterRCNN(detection.FasterRCNN, GeneralizedRCNN):
    """Faster R-CNN, with the arguments of `torchvision.models.detection.FasterRCNN`."""


class MaskRCNN(detection.MaskRCNN, FasterRCNN):
    """Mask R-CNN, with the arguments of `torchvision.models.detection.MaskRCNN`."""


class KeypointRCNN(detection.KeypointRCNN, FasterRCNN):
    """Keypoint R-CNN, with the arguments of `torchvision.models.detection.KeypointRCNN`."""
