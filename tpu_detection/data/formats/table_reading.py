"""What the readers of tables share: the user's answers, the images' sizes, and the names of splits."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tpu_detection.data.options import ReadOptions
from tpu_detection.data.pixels.images import ImageInfo, inspect_image
from tpu_detection.data.reading.discovery import SPLIT_WORDS, UNSPLIT, Source
from tpu_detection.data.reading.early_reading import is_early
from tpu_detection.data.reading.problems import Fault, Problems, show
from tpu_detection.data.reading.raw_labels import DraftImage
from tpu_detection.data.reading.split_names import named_split

NO_COLUMN = "none"
"""As in --columns class=none."""
_EMPTY = ("", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "[]", "{}", "-")


def is_empty(value: object) -> bool:
    if isinstance(value, str):
        return len(value) < 8 and value.casefold() in _EMPTY
    return value is None or value in ([], {}) or value != value


@dataclass
class TableReading:
    source: Source
    options: ReadOptions
    problems: Problems
    _infos: dict[tuple[Path, str, str], ImageInfo | None] = field(default_factory=dict)

    @property
    def given(self) -> Mapping[str, str]:
        return self.options.columns or {}

    @property
    def has_begun(self) -> bool:
        """Whether a stored run goes on, which needs the labels that it was trained on."""
        return is_early(self.options)

    def ask(self, question: Fault) -> None:
        """Refuse what has two readings. A stored run has chosen already, and its digest checks that choice."""
        if not self.has_begun:
            raise question

    def split_of_file(self, file: Path) -> str:
        split = self.source.split_of_table(file)
        if split != UNSPLIT or self.source.is_file or self.has_begun:
            return split
        names = [*re.split(r"[\W_]", file.stem), *reversed(file.relative_to(self.source.root).parts[:-1])]
        others = (name for name in names if name.casefold() not in SPLIT_WORDS)  # Those have had their say.
        return next(filter(None, map(named_split, others)), UNSPLIT)

    def split_of_row(self, value: object, of_file: str) -> str:
        """value: the row's own, in a table where some row has one."""
        if self.has_begun:
            return SPLIT_WORDS.get(str(value).casefold(), of_file)
        if is_empty(value) and of_file != UNSPLIT:
            return of_file
        if split := named_split(str(value)):
            return split
        remedy = f"Write train, val or test, or if the column holds no splits pass --columns split={NO_COLUMN}"
        raise Fault("A row's split could be trained on, or held out", remedy, show(value))

    def inspect(self, image: DraftImage) -> ImageInfo | None:
        """None for a missing or damaged image, which is reported with the others' faults."""
        if (key := (image.label_file, image.split, image.names[0])) not in self._infos:
            try:
                path = image.path or self.source.images.find(image.names[0], image.label_file, image.split)
                self._infos[key] = inspect_image(path, decode=False) if path else None
            except Fault:
                self._infos[key] = None
        return self._infos[key]

    def size(self, image: DraftImage) -> tuple[int, int] | None:
        """The (height, width) that the labels refer to."""
        return image.size or (info.size if (info := self.inspect(image)) else None)
