"""What RetinaNet, FCOS and SSD share: one head that scores and moves every anchor."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn
from torchvision.models.detection import _utils

from tpu_detection.core.step_parts import step_part
from tpu_detection.core.structures import ImageBatch
from tpu_detection.errors import InputError
from tpu_detection.models.common.box_coder import BoxCoder
from tpu_detection.models.common.drop_in import DropInDetector
from tpu_detection.models.common.stock_checks import require_stock, skipped_code

_MODEL_STEPS = ("compute_loss", "postprocess_detections")


class Predictions(NamedTuple):
    outputs: dict[str, Tensor]
    """The head's, [B, N, ...] each: `cls_logits`, `bbox_regression` and, for FCOS, `bbox_ctrness`."""
    anchors: Tensor
    """[N, 4]."""
    level_sizes: list[int]
    """How many of the anchors each feature map has."""


class OneStageDetector(DropInDetector):
    head: nn.Module
    score_thresh: float
    nms_thresh: float
    detections_per_img: int
    topk_candidates: int
    stock_class: type

    @property
    def score_threshold(self) -> float:
        return self.score_thresh

    @score_threshold.setter
    def score_threshold(self, value: float) -> None:
        self.score_thresh = value

    def predictions(self, images: ImageBatch) -> Predictions:
        """Run the backbone and the head."""
        maps = self._feature_maps(images)
        with step_part("heads"):
            outputs = self._head_outputs(maps)
        with step_part("matching"):
            anchors, level_sizes = self._anchors(images, maps)
        check_anchor_count(outputs["cls_logits"], anchors)
        return Predictions(outputs, anchors, level_sizes)

    def _feature_maps(self, images: ImageBatch) -> list[Tensor]:
        with step_part("backbone"):
            features = self.backbone(self.normalize(images))
        return [features] if isinstance(features, Tensor) else list(features.values())

    def _head_outputs(self, maps: list[Tensor]) -> dict[str, Tensor]:
        return self.head(maps)

    def check_parts(self) -> None:
        super().check_parts()
        require_stock("The model", self, self.stock_class, _MODEL_STEPS)

    def ignored_changes(self) -> Iterator[str]:
        yield from super().ignored_changes()
        yield from skipped_code("model", self, self.stock_class, ("forward", "eager_outputs", *_MODEL_STEPS))

    def _anchors(self, images: ImageBatch, maps: list[Tensor]) -> tuple[Tensor, list[int]]:
        raise NotImplementedError


def check_anchor_count(logits: Tensor, anchors: Tensor) -> None:
    if logits.shape[1] != anchors.shape[0]:  # `len` would pin a symbolic size in an export.
        raise InputError(
            f"The head predicts {logits.shape[1]} anchors, but anchor_generator makes {len(anchors)}. Build the head "
            "for anchor_generator.num_anchors_per_location()."
        )


def static_coder(stock: _utils.BoxCoder) -> BoxCoder:
    return BoxCoder(stock.weights, stock.bbox_xform_clip)


def require_stock_coder(name: str, coder: object) -> None:
    require_stock(name, coder, _utils.BoxCoder, ("encode_single", "decode_single"))
