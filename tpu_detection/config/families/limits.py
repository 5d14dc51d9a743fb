"""Compute how many detections, proposals and candidates a model needs for the objects in an image."""

from collections.abc import Mapping

from tpu_detection.config.section import MOST_SLOTS
from tpu_detection.core.canvas import round_up

_SLOTS_A_DETECTION = {
    "detections_per_img": 1,
    "box_detections_per_img": 1,
    "rpn_post_nms_top_n_test": 3,
    "rpn_post_nms_top_n_train": 3,
    "rpn_pre_nms_top_n_test": 5,
    "rpn_pre_nms_top_n_train": 5,
    "topk_candidates": 5,
}
"""Before NMS, several candidates lie on each object."""


def detections_for(objects: int) -> int:
    """Return how many detections that many objects need, with room for false positives that outscore them."""
    return round_up(objects + objects // 4, 20)


def raised(limits: Mapping[str, int], objects: int) -> dict[str, int]:
    """Return all limits, raised with room to spare, if any is below `objects`. Otherwise return nothing."""
    if all(limit >= objects for limit in limits.values()):
        return {}
    room = detections_for(objects)
    return {key: max(limit, min(_SLOTS_A_DETECTION[key] * room, MOST_SLOTS)) for key, limit in limits.items()}
