"""The choices that a data set's files leave open."""

from dataclasses import dataclass
from typing import Literal

Format = Literal["coco", "yolo", "voc", "labelme", "masks"]


@dataclass(frozen=True)
class ReadOptions:
    crowds_as_objects: bool = False
    """Read COCO's crowds and VOC's difficult objects as ordinary objects."""
    skip_bad_images: bool = False
    """Leave out, and count, images that are missing, undecodable or not of their annotated size."""
    keypoints: bool | None = None
    """True: require keypoints, and prefer person_keypoints_*.json to instances_*.json. False: ignore them."""
    boxes_as_masks: bool = False
    """Give an object without a mask its box as one."""
    format: Format | None = None
    """Which labels to read where a folder holds several kinds. None detects it."""
