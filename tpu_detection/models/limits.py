"""Raise a built model's limits on detections, proposals and candidates, so that it can find every object."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from tpu_detection.config.families.limits import raised

logger = logging.getLogger(__name__)


def make_room(model: object, objects: int) -> None:
    """Raise a built model's inference limits to fit `objects`. A DETR's queries are weights, so they stay."""
    places, queries = _places(model), getattr(model, "most_objects", None) or objects
    limits = raised({key: holder[name] for key, (holder, name) in places.items()}, objects)
    if limits and queries >= objects:
        listed = ", ".join(f"{key} {limit}" for key, limit in limits.items())
        logger.info("An image has %d objects, so the model's limits are raised: %s.", objects, listed)
        for key, (holder, name) in places.items():
            holder[name] = limits[key]


@contextmanager
def keeping_limits(model: object) -> Iterator[None]:
    """Restore the model's limits after the block, undoing any `make_room` in it."""
    before = [(holder, name, holder[name]) for holder, name in _places(model).values()]
    try:
        yield
    finally:
        for holder, name, limit in before:
            holder[name] = limit


def _places(model: object) -> dict[str, tuple[dict[str, int], str]]:
    """Return the dict and the key under which torchvision's classes, and so ours, keep each limit."""
    own, rpn, heads = getattr(model, "__dict__", {}), getattr(model, "rpn", None), getattr(model, "roi_heads", None)
    places = {
        "detections_per_img": (own, "detections_per_img"),
        "topk_candidates": (own, "topk_candidates"),
        "box_detections_per_img": (getattr(heads, "__dict__", {}), "detections_per_img"),
        "rpn_pre_nms_top_n_test": (getattr(rpn, "_pre_nms_top_n", {}), "testing"),
        "rpn_post_nms_top_n_test": (getattr(rpn, "_post_nms_top_n", {}), "testing"),
    }
    return {key: (holder, name) for key, (holder, name) in places.items() if name in holder}
