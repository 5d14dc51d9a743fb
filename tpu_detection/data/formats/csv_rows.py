"""Split a table's text into a header and rows, and lose none to a quote or a comment."""

import csv
import io
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tpu_detection.data.formats.csv_columns import find_columns
from tpu_detection.data.formats.table_reading import TableReading
from tpu_detection.data.pixels.images import IMAGE_SUFFIXES
from tpu_detection.data.reading.parsing import EXPORT_AGAIN
from tpu_detection.data.reading.problems import Fault, show

_SEPARATORS, _TITLE_ROWS, _SAMPLED_TEXT = ",;\t|", 20, 1 << 16
_RETINANET_COLUMNS = ["image", "xmin", "ymin", "xmax", "ymax", "class"]
"""keras-retinanet's table, which Roboflow writes too, has no header."""
_RETINANET_ROW = re.compile(r"[^,\n]+\.(jpe?g|png)(,\d*){4},([^\W\d][^,\r\n]*)?\r?$", re.IGNORECASE | re.MULTILINE)


class Row(NamedTuple):
    line: int
    cells: list[str]
    run_on: list[str]
    """The row's lines after the first, where a quoted value holds a line end."""


class Header(NamedTuple):
    separator: str
    line: int
    names: list[str]
    columns: dict[str, int]
    """The index of each role's column."""

    def fits(self, cells: Sequence[str]) -> bool:
        """True if the cells are a row of this table, and not prose."""
        first, image = next(iter(self.columns.values())), self.columns["image"]
        if len(cells) <= max(first, image) or not cells[image]:
            return False
        if len(cells) == len(self.names) and cells[image].lower().endswith(IMAGE_SUFFIXES):
            return True
        if self.columns.keys() & {"xmin", "x", "cx"}:
            corners = list(self.columns.values())[:4]
            return all(re.fullmatch(r"[-+.,\deE]+", "".join(cells[index : index + 1])) for index in corners)
        return len(re.findall(r"[\d.]+", cells[first])) >= (4 if "box" in self.columns else 2)


def find_header(text: str, given: Mapping[str, str]) -> Header | None:
    tables = {separator: _rows(text[:_SAMPLED_TEXT], separator) for separator in _SEPARATORS}
    # Row by row, since with the wrong separator a later row's values can look like a header.
    for index, (separator, rows) in itertools.product(range(_TITLE_ROWS), tables.items()):
        names = rows[index].cells if index < len(rows) else []
        if len(names) > 1 and (columns := find_columns(names, given, [row.cells for row in rows[index + 1 :]])):
            return Header(separator, rows[index].line, names, columns)
    if not given and _RETINANET_ROW.match(text):
        return Header(",", 0, _RETINANET_COLUMNS, find_columns(_RETINANET_COLUMNS, given) or {})
    return None


def data_rows(text: str, header: Header, file: Path, reading: TableReading) -> list[Row]:
    """Return the rows that hold data, padded to the header's length. Every row is entered in the ledger."""
    rows, kept, problems = _rows(text, header.separator), [], reading.problems
    problems.ledger.see(file, len(rows))
    first_cells = {row.cells[0] for row in rows}
    for row in rows:
        for number, line in enumerate(row.run_on, row.line + 1):
            if any(header.fits(each.cells) for each in _rows(line, header.separator)):
                remedy = "Close the quote, or remove it"
                reading.ask(Fault("A quote runs on over other rows", remedy, f"line {row.line} takes in line {number}"))
        is_aside = row.line <= header.line or row.cells[0].startswith("#")
        is_header = [cell.lstrip("\ufeff") for cell in row.cells] == header.names
        if is_header or (is_aside and (reading.options.early_rules or not header.fits(row.cells))):
            problems.ledger.pass_over(file)
        elif _is_commented_out(row.cells[0], header, first_cells, file, reading):
            fault = Fault("A row behind a # was left out", "Remove the # to use it", show(row.cells[0]))
            problems.drop(fault, file, f"line {row.line}")
        else:
            row.cells.extend([""] * (len(header.names) - len(row.cells)))
            kept.append(row)
    return kept


def _is_commented_out(first: str, header: Header, first_cells: set[str], file: Path, reading: TableReading) -> bool:
    """True if a leading # makes the row a comment. A file's name, a class or a number may begin with # too."""
    if not first.startswith("#"):
        return False
    if header.columns["image"] == 0:
        return reading.source.images.find(first, file) is None
    return first.startswith("# ") or (first[1:] in first_cells and header.columns.get("class") == 0)


def _rows(text: str, separator: str) -> list[Row]:
    lines = list(io.StringIO(text.rstrip("\x1a\0"), newline=""))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, done = [], 0
    # A mask can be longer than the library's limit, which belongs to the whole process.
    limit = csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    try:
        for cells in reader:
            if "".join(cells).strip():
                rows.append(Row(done + 1, [cell.strip() for cell in cells], lines[done + 1 : reader.line_num]))
            done = reader.line_num
    except csv.Error as error:
        raise Fault("The file is not valid CSV", EXPORT_AGAIN, f"line {reader.line_num}: {error}") from None
    finally:
        csv.field_size_limit(limit)
    return rows
