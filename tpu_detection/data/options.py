"""The choices that a data set's files leave open."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from tpu_detection.config import DataConfig

Format = Literal["coco", "yolo", "voc", "labelme", "masks", "csv", "huggingface"]
YoloRows = Literal["polygons", "tracked", "tracked-polygons"]
MaskValues = Literal["objects", "classes"]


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
    classes: Sequence[str] | None = None
    """The classes to keep, in order. "old=new" renames one, or merges several, and "*" stands for the rest."""
    columns: Mapping[str, str] | None = None
    """For a table: the column of each role that its header leaves open, as in {"xywh": "bbox"}."""
    allow_losses: bool = False
    """Go on although many objects, label files or images are left out, or taken for crowds or background."""
    yolo_rows: YoloRows | None = None
    """Where YOLO's rows do not tell: that long ones are polygons, that a tracker's columns end them, or both."""
    mask_values: MaskValues | None = None
    """Where PNG masks do not tell: whether a value is one object, or a class whose separate regions are objects."""
    encoding: str | None = None
    """That of the label files that are not Unicode, such as "cp1252" or "gbk"."""

    @staticmethod
    def of(settings: "DataConfig", keypoints: bool | None) -> "ReadOptions":
        return ReadOptions(keypoints=keypoints, **settings.model_dump(include=set(vars(ReadOptions()))))

    def as_settings(self) -> dict[str, Any]:
        """Those that are switched on, as keys of a config's `data` section."""
        return {key: value for key, value in vars(self).items() if value and key != "keypoints"}
