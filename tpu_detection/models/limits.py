"""The limits on an image's detections, proposals and candidates, and how they follow the objects in the data."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tpu_detection.core.canvas import round_up

logger = logging.getLogger(__name__)

_MOST_SLOTS = 100_000
"""What a config allows."""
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
    """With room for some false alarms that outscore an object."""
    return round_up(objects + objects // 4, 20)


def raised(limits: Mapping[str, int], objects: int) -> dict[str, int]:
    """Nothing if every limit reaches that many objects, and otherwise all of them, with room to spare."""
    if all(limit >= objects for limit in limits.values()):
        return {}
    room = detections_for(objects)
    return {key: max(limit, min(_SLOTS_A_DETECTION[key] * room, _MOST_SLOTS)) for key, limit in limits.items()}


def make_room(model: object, objects: int) -> None:
    """Raise the limits of inference in a model that is built. A DETR's queries are part of its weights, and stay."""
    places, queries = _places(model), getattr(model, "most_objects", None) or objects
    limits = raised({key: holder[name] for key, (holder, name) in places.items()}, objects)
    if limits and queries >= objects:
        listed = ", ".join(f"{key} {limit}" for key, limit in limits.items())
        logger.info("An image has %d objects, so the model's limits are raised: %s.", objects, listed)
        for key, (holder, name) in places.items():
            holder[name] = limits[key]


@contextmanager
def keeping_limits(model: object) -> Iterator[None]:
    """Undoes any `make_room` in the block."""
    before = [(holder, name, holder[name]) for holder, name in _places(model).values()]
    try:
        yield
    finally:
        for holder, name, limit in before:
            holder[name] = limit


def _places(model: object) -> dict[str, tuple[dict[str, int], str]]:
    """For each option, the dict and the key under which torchvision's classes, and so ours, keep it."""
    own, rpn, heads = getattr(model, "__dict__", {}), getattr(model, "rpn", None), getattr(model, "roi_heads", None)
    places = {
        "detections_per_img": (own, "detections_per_img"),
        "topk_candidates": (own, "topk_candidates"),
        "box_detections_per_img": (getattr(heads, "__dict__", {}), "detections_per_img"),
        "rpn_pre_nms_top_n_test": (getattr(rpn, "_pre_nms_top_n", {}), "testing"),
        "rpn_post_nms_top_n_test": (getattr(rpn, "_post_nms_top_n", {}), "testing"),
    }
    return {key: (holder, name) for key, (holder, name) in places.items() if name in holder}
