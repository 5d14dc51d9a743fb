"""Keypoint names, mirror pairs and sigmas."""

import re
from collections.abc import Sequence
from typing import Any

from tpu_detection.core.records import KeypointSchema
from tpu_detection.data.reading import limits
from tpu_detection.data.reading.parsing import EXPORT_AGAIN, as_list, numbers, whole_number
from tpu_detection.data.reading.problems import Fault, show

_PAIRED_SIGMAS = {
    **{"eye": 0.025, "ear": 0.035, "shoulder": 0.079, "elbow": 0.072},
    **{"wrist": 0.062, "hip": 0.107, "knee": 0.087, "ankle": 0.089},
}
PERSON_SIGMAS = {"nose": 0.026} | {
    f"{side}_{part}": sigma for part, sigma in _PAIRED_SIGMAS.items() for side in ("left", "right")
}
"""COCO's 17 keypoints, in its order."""
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


def keypoint_schema(
    names: Sequence[str], *, flip_order: Any = None, sigmas: Any = None, skeleton: Any = None
) -> KeypointSchema:
    """Check what a file states, and infer from the names what it does not."""
    check_keypoint_count(len(names))
    keys = list(map(_key, names))
    if sigmas:
        sigmas = tuple(numbers(sigmas, "sigmas").tolist())
        if len(sigmas) != len(names) or min(sigmas) <= 0:
            raise Fault("The sigmas are not one positive number a keypoint", EXPORT_AGAIN, show(sigmas))
    elif sorted(keys) == sorted(PERSON_SIGMAS):
        sigmas = tuple(PERSON_SIGMAS[key] for key in keys)
    return KeypointSchema(
        names=tuple(names),
        flip_order=_checked_flip_order(flip_order, len(names)) if flip_order else _mirror_by_name(keys),
        sigmas=sigmas or None,
        skeleton=_limbs(skeleton or [], len(names)),
    )


def check_keypoint_count(count: int) -> None:
    if not 1 <= count <= limits.KEYPOINTS:
        raise Fault(f"The number of keypoints is not 1 to {limits.KEYPOINTS}", EXPORT_AGAIN, str(count))


def _checked_flip_order(value: Any, count: int) -> tuple[int, ...]:
    order = tuple(whole_number(index, "a flip index") for index in as_list(value, "the flip order"))
    if sorted(order) != list(range(count)) or any(order[other] != own for own, other in enumerate(order)):
        remedy = "List, for each keypoint, the 0-based index of its mirror image"
        raise Fault("The flip order does not pair the keypoints", remedy, f"{show(order)} for {count} keypoints")
    return order


def unpaired(names: Sequence[str]) -> list[str]:
    """Return the keypoints that name a side and have no counterpart on the other side."""
    keys = set(map(_key, names))
    return [name for name in names if _mirrored(_key(name)) not in keys]


def _key(name: str) -> str:
    return "_".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W_]+", name)).lower()


def _mirrored(key: str) -> str:
    return "_".join(_OTHER_SIDE.get(word, word) for word in key.split("_"))


def _mirror_by_name(keys: list[str]) -> tuple[int, ...] | None:
    mirrored = list(map(_mirrored, keys))
    if mirrored == keys or set(mirrored) != set(keys) or len(set(keys)) < len(keys):
        return None
    return tuple(keys.index(key) for key in mirrored)


def _limbs(skeleton: Any, count: int) -> tuple[tuple[int, int], ...]:
    """Parse a skeleton. COCO counts from 1, and some tools from 0. Limbs are only drawn, so a bad one is no error."""
    try:
        ends = numbers(skeleton, "the skeleton").astype(int).tolist()
    except Fault:
        return ()
    first = 0 if 0 in ends else 1
    pairs = ((a - first, b - first) for a, b in zip(ends[::2], ends[1::2], strict=False))
    return tuple(pair for pair in pairs if min(pair) >= 0 and max(pair) < count)
