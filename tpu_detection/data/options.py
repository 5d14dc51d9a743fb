"""The choices that a data set's files leave open."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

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
    """The column of each role that a table's header does not make clear, as in {"xywh": "bbox"}."""
    allow_losses: bool = False
    """Go on although many objects, label files or images are left out, or taken for crowds or background."""
    yolo_rows: YoloRows | None = None
    """How to read ambiguous YOLO rows: as polygons, as ending in a tracker's columns, or as both."""
    mask_values: MaskValues | None = None
    """Whether a value in ambiguous PNG masks is one object, or a class whose separate regions are objects."""
    encoding: str | None = None
    """The encoding of label files that are not Unicode, such as "cp1252" or "gbk"."""
    early_rules: ClassVar[bool] = False
    """This is no option. `EarlyReading` sets it, and says what it does."""

    @staticmethod
    def of(settings: "DataConfig", keypoints: bool | None) -> "ReadOptions":
        return ReadOptions(keypoints=keypoints, **settings.model_dump(include=set(vars(ReadOptions()))))

    def as_settings(self) -> dict[str, Any]:
        """Return the options that are switched on, as keys of a config's `data` section."""
        return {key: value for key, value in vars(self).items() if value and key != "keypoints"}
