"""A config's `model.options` for the R-CNNs."""

from pydantic import model_validator

from tpu_detection.config.families.family import AnchorOptions
from tpu_detection.config.section import Fraction, Positive, Slots
from tpu_detection.models.limits import detections_for


class RcnnOptions(AnchorOptions):
    rpn_pre_nms_top_n_train: Slots | None = None
    rpn_pre_nms_top_n_test: Slots | None = None
    rpn_post_nms_top_n_train: Slots | None = None
    rpn_post_nms_top_n_test: Slots | None = None
    rpn_nms_thresh: Fraction | None = None
    rpn_fg_iou_thresh: Fraction | None = None
    rpn_bg_iou_thresh: Fraction | None = None
    rpn_batch_size_per_image: Slots | None = None
    rpn_positive_fraction: Fraction | None = None
    rpn_score_thresh: Fraction | None = None
    box_score_thresh: Fraction | None = None
    box_nms_thresh: Fraction | None = None
    box_detections_per_img: Slots | None = None
    box_fg_iou_thresh: Fraction | None = None
    box_bg_iou_thresh: Fraction | None = None
    box_batch_size_per_image: Slots | None = None
    box_positive_fraction: Fraction | None = None
    bbox_reg_weights: tuple[Positive, Positive, Positive, Positive] | None = None

    @model_validator(mode="after")
    def _check_thresholds(self) -> "RcnnOptions":
        for stage, defaults in (("rpn", (0.3, 0.7)), ("box", (0.5, 0.5))):
            given = getattr(self, f"{stage}_bg_iou_thresh"), getattr(self, f"{stage}_fg_iou_thresh")
            low, high = (d if g is None else g for g, d in zip(given, defaults, strict=True))
            if low > high:
                raise ValueError(f"{stage}_bg_iou_thresh ({low}) is above {stage}_fg_iou_thresh ({high})")
        return self


def cpu_options(objects: int) -> dict[str, int]:
    """Enough proposals and detections for the objects, and no more than that."""
    detections = detections_for(objects)
    proposals = max(100, 3 * detections)
    return {
        "rpn_pre_nms_top_n_train": proposals + 400,
        "rpn_post_nms_top_n_train": proposals + 200,
        "rpn_pre_nms_top_n_test": proposals + 200,
        "rpn_post_nms_top_n_test": proposals,
        "box_batch_size_per_image": 64,
        "box_detections_per_img": detections,
    }
