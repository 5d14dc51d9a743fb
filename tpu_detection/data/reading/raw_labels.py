"""Labels as a file states them. Each reader returns a `Draft`, and one set of checks makes records of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tpu_detection.core.records import Box, KeypointSchema, Rle
from tpu_detection.data.reading.discovery import FileIndex, fold, path_parts
from tpu_detection.data.reading.problems import Fault

DEFAULT_CLASS = "object"
"""The class of objects whose files name none."""


@dataclass(slots=True)
class DraftObject:
    record: str
    """Where the object stands in its file, for messages."""
    name: str
    box: Box | None = None
    segmentation: list[np.ndarray] | Rle | None = None
    keypoints: np.ndarray | None = None
    area: float | None = None
    crowd: bool = False


@dataclass(slots=True)
class DraftImage:
    label_file: Path
    split: str
    names: tuple[str, ...]
    """What the image file may be called, the likeliest first."""
    path: Path | None = None
    """The image file, once it is known."""
    size: tuple[int, int] | None = None
    """The (height, width) that the labels state."""
    objects: list[DraftObject] = field(default_factory=list)
    image_id: int | str | None = None
    in_fractions: bool = False
    """Whether coordinates are fractions of the image's sides."""
    fault: Fault | None = None
    """What is wrong with the image, if the reader already knows."""

    @property
    def record(self) -> str:
        return f"image {self.names[0]}"

    def file_among(self, files: FileIndex) -> Path | None:
        found = (files.find(name, self.label_file, self.split) for name in self.names)
        return self.path or next(filter(None, found), None)


@dataclass
class Draft:
    images: list[DraftImage] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    """The declared classes, in order. Any other name that an object has is added."""
    category_ids: dict[str, dict[str, int]] = field(default_factory=dict)
    """The ids by split and class, where the files have any."""
    keypoints: KeypointSchema | None = None
    images_among: FileIndex | None = None
    """The images to search and to report if they have no labels, in formats with a label file for each image."""
    has_split_lists: bool = False
    """Whether lists of images gave the splits."""
    lacks_names: bool = False
    """Whether the classes go by their numbers, because no file names them."""

    def rename(self, changes: Mapping[str, str], split: str) -> None:
        """Rename classes in the objects and ids of one split."""
        for item in (item for image in self.images if image.split == split for item in image.objects):
            item.name = changes.get(item.name, item.name)
        ids = reversed(self.category_ids.get(split, {}).items())
        self.category_ids[split] = {changes.get(name, name): key for name, key in ids}


def image_names(label_file: Path, *stated: object) -> tuple[str, ...]:
    """Return what a label file's image may be called. Files get renamed, so its own name beats one inside it."""
    names = [name for name in stated if isinstance(name, str) and path_parts(name)]
    agreeing = [name for name in names if fold(Path(path_parts(name)[-1]).stem) == fold(label_file.stem)]
    return tuple(dict.fromkeys([*agreeing, label_file.stem, *names]))
