"""A table with a row for each box, as Kaggle's competitions and Roboflow give it."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tpu_detection.core.records import Box
from tpu_detection.data.formats.box_lists import note_fractions, settle_boxes
from tpu_detection.data.formats.csv_columns import ROLES, find_columns
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.reading import limits, parsing
from tpu_detection.data.reading.discovery import SPLIT_WORDS, Source
from tpu_detection.data.reading.parsing import EXPORT_AGAIN
from tpu_detection.data.reading.problems import Fault, Problems, show
from tpu_detection.data.reading.raw_labels import DEFAULT_CLASS, Draft, DraftImage, DraftObject

SUFFIXES = (".csv", ".tsv")
_SEPARATORS, _TITLE_ROWS = ",;\t|", 20
_EMPTY = ("", "nan", "na", "n/a", "null", "none", "[]", "-")
_Header = tuple[str, int, list[str], dict[str, int]]
"""The separator, the header's line, its names, and each role's column."""


def find(source: Source, options: ReadOptions) -> list[Path]:
    def is_table(file: Path) -> bool:
        try:
            # Names outside ASCII do not survive a peek.
            given = options.columns or {}
            return not all(map(str.isascii, given.values())) or bool(_header(parsing.peek(file), given))
        except Fault:  # Reading it says what is open.
            return True

    return list(filter(is_table, source.given(*SUFFIXES)))


def read(files: list[Path], source: Source, options: ReadOptions, problems: Problems) -> Draft:
    draft = Draft(images_among=source.images)
    for file in files:
        with problems.at(file):
            draft.images += _read_file(file, source, options.columns or {}, problems)
    return draft


def unknown_columns(file: Path, options: ReadOptions) -> Fault:
    """For a table that `find` has passed over."""
    first = next(filter(str.strip, parsing.peek(file).splitlines()), "")
    cause = "The table lacks a column that --columns names" if options.columns else "The table has no known box columns"
    remedy = (
        "Give it a header, and name its columns as in --columns image=file,class=kind,xmin=a,ymin=b,xmax=c,ymax=d. "
        f"The roles are {', '.join(ROLES)}"
    )
    return Fault(cause, remedy, f"{file.name} begins {show(first)}")


def _header(text: str, given: Mapping[str, str]) -> _Header | None:
    for separator in _SEPARATORS:
        for line, row in itertools.islice(_rows(text[: 1 << 16], separator), _TITLE_ROWS):
            if len(row) > 1 and (columns := find_columns(row, given)):
                return separator, line, row, columns
    return None


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text.rstrip("\x1a\0"), newline=""), delimiter=separator, skipinitialspace=True)
    try:
        yield from ((reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip())
    except csv.Error as error:
        raise Fault("The file is not valid CSV", EXPORT_AGAIN, f"line {reader.line_num}: {error}") from None


def _read_file(file: Path, source: Source, given: Mapping[str, str], problems: Problems) -> list[DraftImage]:
    text = parsing.read_text(file, limits.JSON_BYTES, problems)
    if (header := _header(text, given)) is None:
        raise unknown_columns(file, ReadOptions(columns=given))
    separator, header_line, names, columns = header
    own_split = source.split_of_table(file)
    images: dict[tuple[str, str], DraftImage] = {}
    for line, row in _rows(text, separator):
        if line <= header_line or [cell.lstrip("\ufeff") for cell in row] == names or row[0].startswith("#"):
            continue
        with problems.at(file, f"line {line}"):
            if any(row[len(names) :]):
                detail = f"{len(row)} values under {len(names)} columns"
                raise Fault("A row is longer than the header", "Put values that hold the separator in quotes", detail)
            cells = {role: row[index] if index < len(row) else "" for role, index in columns.items()}
            if not (name := cells["image"]):
                raise Fault("A row names no image", "Fill it in, or remove the row")
            split = SPLIT_WORDS.get(cells.get("split", "").casefold(), own_split)
            size = parsing.image_size(
                *(None if _is_empty(cells.get(k, "")) else cells[k] for k in ("image_height", "image_width"))
            )
            image = images.setdefault((split, name), DraftImage(file, split, (name,), size=size))
            if box := _box(cells):
                label = parsing.class_name(cells.get("class", DEFAULT_CLASS), "the class")
                image.objects.append(DraftObject(f"line {line}", label, box))
    found = list(images.values())
    if "box" in columns:
        settle_boxes(found, given, names[columns["box"]], source, problems)
    note_fractions(found)
    _note_columns(file, names, columns, problems)
    return found


def _is_empty(cell: str) -> bool:
    return cell.casefold() in _EMPTY


def _box(cells: Mapping[str, str]) -> Box | None:
    """None in the row of an image without objects. A list's numbers are returned as they stand."""
    if "box" in cells:
        if _is_empty(cells["box"]):
            return None
        if len(parts := re.findall(r"[^\s,;\[\]()]+", cells["box"])) != 4:
            raise Fault("A box is not a list of four numbers", "Give each box its own row", show(cells["box"]))
        x1, y1, x2, y2 = (parsing.number(part, "a value of the box") for part in parts)
        return x1, y1, x2, y2
    roles = list(cells)[:4]
    if all(_is_empty(cells[role]) for role in roles):
        return None
    x, y, third, fourth = (parsing.number(cells[role], role) for role in roles)
    if "xmax" in roles:
        return x, y, third, fourth
    x, y = (x - third / 2, y - fourth / 2) if "cx" in roles else (x, y)
    return x, y, x + third, y + fourth


def _note_columns(file: Path, names: Sequence[str], columns: Mapping[str, int], problems: Problems) -> None:
    if "score" in columns:
        fault = Fault("The table has a confidence, but every row was read as a label", "Remove the unsure rows")
        problems.warn(fault, file, names[columns["score"]])
    if "class" not in columns and (unused := [n for i, n in enumerate(names) if n and i not in columns.values()]):
        fault = Fault(
            f"No column names a class, so all are {DEFAULT_CLASS!r}", "If one does, pass --columns class=NAME"
        )
        problems.warn(fault, file, f"not read: {show(unused)}")
