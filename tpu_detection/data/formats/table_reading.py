"""What the readers of tables share: the user's answers, the images' sizes, and the names of splits."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tpu_detection.data.options import ReadOptions
from tpu_detection.data.pixels.images import ImageInfo, inspect_image
from tpu_detection.data.reading.discovery import SPLIT_WORDS, UNSPLIT, Source, named_split
from tpu_detection.data.reading.problems import Fault, Problems, show
from tpu_detection.data.reading.raw_labels import DraftImage

NO_COLUMN = "none"
"""The value that switches a role off, as in --columns class=none."""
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

    def ask(self, question: Fault) -> None:
        """Refuse an ambiguous table, except in an early run, whose digest checks the reading that it began with."""
        if not self.options.early_rules:
            raise question

    def split_of_file(self, file: Path) -> str:
        split = self.source.split_of_table(file)
        if split != UNSPLIT or self.source.is_file or self.options.early_rules:
            return split
        names = [*re.split(r"[\W_]", file.stem), *reversed(file.relative_to(self.source.root).parts[:-1])]
        others = (name for name in names if name.casefold() not in SPLIT_WORDS)  # `split_of_table` has tried those.
        return next(filter(None, map(named_split, others)), UNSPLIT)

    def split_of_row(self, value: object, of_file: str) -> str:
        """Return the split of a row whose split column holds `value`, or that of its file."""
        if self.options.early_rules:
            return SPLIT_WORDS.get(str(value).casefold(), of_file)
        if is_empty(value) and of_file != UNSPLIT:
            return of_file
        if split := named_split(str(value)):
            return split
        remedy = f"Write train, val or test, or if the column holds no splits pass --columns split={NO_COLUMN}"
        raise Fault("A row's split could be trained on, or held out", remedy, show(value))

    def inspect(self, image: DraftImage) -> ImageInfo | None:
        """Inspect the image's file. Return None if it is missing or damaged, which is reported later."""
        if (key := (image.label_file, image.split, image.names[0])) not in self._infos:
            try:
                path = image.file_among(self.source.images)
                self._infos[key] = inspect_image(path, decode=False) if path else None
            except Fault:
                self._infos[key] = None
        return self._infos[key]

    def size(self, image: DraftImage) -> tuple[int, int] | None:
        """Return the (height, width) that the labels refer to."""
        return image.size or (info.size if (info := self.inspect(image)) else None)
