"""A table with a row for each box, as Kaggle's competitions and Roboflow give it."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tpu_detection.core.records import Box
from tpu_detection.data.formats.csv_columns import ROLES, find_columns
from tpu_detection.data.formats.table_values import have_their_images_size, note_fractions, settle_boxes, table_class
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.reading import limits, parsing
from tpu_detection.data.reading.discovery import SPLIT_WORDS, Source
from tpu_detection.data.reading.parsing import EXPORT_AGAIN
from tpu_detection.data.reading.problems import Fault, Problems, show
from tpu_detection.data.reading.raw_labels import DEFAULT_CLASS, Draft, DraftImage, DraftObject

SUFFIXES = (".csv", ".tsv")
_SEPARATORS, _TITLE_ROWS = ",;\t|", 20
_EMPTY = ("", "nan", "na", "n/a", "null", "none", "[]", "-")
_RETINANET_COLUMNS = ["image", "xmin", "ymin", "xmax", "ymax", "class"]
"""keras-retinanet's table, which Roboflow writes too, has no header."""
_RETINANET_ROW = re.compile(r"[^,\n]+\.(jpe?g|png)(,\d*){4},([^\W\d][^,\r\n]*)?\r?$", re.IGNORECASE | re.MULTILINE)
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
            images = _read_file(file, source, options.columns or {}, problems)
            keys = {(image.split, image.names, file.parent) for image in images}
            if twice := [each for each in draft.images if (each.split, each.names, each.label_file.parent) in keys]:
                raise Fault(
                    "Two tables label the same images", "Give the path of one", f"as does {twice[0].label_file}"
                )
            draft.images += images
    return draft


def unknown_columns(file: Path, options: ReadOptions) -> Fault:
    """For a table that `find` has passed over."""
    first = next(filter(str.strip, parsing.peek(file).splitlines()), "")
    cause = "The table lacks a column that --columns names" if options.columns else "The table has no known box columns"
    remedy = (
        "It needs a header, and a row for each box. Name its columns as in "
        f"--columns image=file,class=kind,xmin=a,ymin=b,xmax=c,ymax=d. The roles are {', '.join(ROLES)}"
    )
    return Fault(cause, remedy, f"{file.name} begins {show(first)}")


def _header(text: str, given: Mapping[str, str]) -> _Header | None:
    for separator in _SEPARATORS:
        for line, row in itertools.islice(_rows(text[: 1 << 16], separator), _TITLE_ROWS):
            if len(row) > 1 and (columns := find_columns(row, given)):
                return separator, line, row, columns
    if not given and _RETINANET_ROW.match(text):
        return ",", 0, _RETINANET_COLUMNS, find_columns(_RETINANET_COLUMNS, given) or {}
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
                item = DraftObject(f"line {line}", table_class(cells.get("class", DEFAULT_CLASS)), box)
                item.crowd = parsing.flag(cells.get("crowd"), "the crowd column")
                image.objects.append(item)
    found = list(images.values())
    if "box" in columns:
        settle_boxes(found, given, names[columns["box"]], source, problems)
    note_fractions(found)
    if "x" in columns and not given.keys() & {"x", "y"} and any(image.in_fractions for image in found):
        x, y = (names[columns[role]] for role in "xy")
        ways = f"--columns cx={x},cy={y} or --columns x={x},y={y}"
        raise Fault("In fractions, x and y could be a box's centre or its corner", f"Say which with {ways}")
    if "w" in columns and "w" not in given and have_their_images_size(found, source):
        raise Fault("Width and height are the image's, and not the box's", "Name the box's with --columns w=A,h=B")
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
        fault = Fault("The table has a confidence, but every row was read as a label", "Remove any unsure rows")
        problems.warn(fault, file, names[columns["score"]])
    if "angle" in columns:
        fault = Fault("The table has an angle, but every box was read as upright", "Export turned boxes as polygons")
        problems.warn(fault, file, names[columns["angle"]])
    if "class" not in columns and (unused := [n for i, n in enumerate(names) if n and i not in columns.values()]):
        fault = Fault(
            f"No column names a class, so all are {DEFAULT_CLASS!r}", "If one does, pass --columns class=NAME"
        )
        problems.warn(fault, file, f"not read: {show(unused)}")
