"""Write the likely label errors as a CSV file, and tell such a file from one that a user has worked in."""

import csv
import hashlib
import io
import itertools
import re
from collections.abc import Iterator, Sequence

from tpu_detection.core.records import Annotation, Detection
from tpu_detection.evaluation.label_errors.review import LabelReview
from tpu_detection.storage.location import Location
from tpu_detection.storage.ownership import begins_with

# No reader knows these names of corners, so a list that lies in a data set's folder is not taken for its labels.
_COLUMNS = (
    *("split", "rank", "kind", "suspicion", "image", "image_id"),
    *("label_class", "label_x1", "label_y1", "label_x2", "label_y2"),
    *("model_class", "model_x1", "model_y1", "model_x2", "model_y2", "model_score", "checksum"),
)
_HEADER = ",".join(_COLUMNS).encode() + b"\n"
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_DIGITS = 12


def label_errors_csv(reviews: Sequence[LabelReview]) -> bytes:
    """Return the file's content. Its last cell is a checksum of all before it, so that any edit shows."""
    rows = "\n".join(_line(row) for review in reviews for row in _rows(review)).encode(errors="backslashreplace")
    if not rows:
        return _HEADER
    # Excel reads UTF-8 only after the mark, which some other programs take for part of the first column's name.
    content = (b"" if rows.isascii() else _BYTE_ORDER_MARK) + _HEADER + rows
    return content + _checksum(content)


def is_unedited(file: Location) -> bool:
    """True if the file is exactly as `label_errors_csv` made it."""
    if not begins_with(file, b"(%b)?%b" % (_BYTE_ORDER_MARK, re.escape(_HEADER))):
        return False
    content, end = file.read(), -_DIGITS - 1
    return content == _HEADER or content[end:] == _checksum(content[:end])


def write_label_errors(folder: Location, stem: str, reviews: Sequence[LabelReview]) -> str:
    """Write the first of STEM.csv, STEM-2.csv and so on that is absent or is an unedited list, and return its name."""
    names = (f"{stem}.csv" if number == 1 else f"{stem}-{number}.csv" for number in itertools.count(1))
    present = {name.casefold() for name in folder.names()}
    name = next(name for name in names if name.casefold() not in present or is_unedited(folder / name))
    (folder / name).write(label_errors_csv(reviews))
    return name


def remove_label_errors(folder: Location, stem: str) -> None:
    """Remove the lists that `write_label_errors` wrote, unless they have been edited."""
    for name in folder.names():
        if re.fullmatch(rf"{re.escape(stem)}(-\d+)?\.csv", name) and is_unedited(folder / name):
            (folder / name).remove()


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest()[:_DIGITS].encode() + b"\n"


def _rows(review: LabelReview) -> Iterator[list[object]]:
    def cells(side: Annotation | Detection | None) -> list[object]:
        if side is None:
            return [""] * 5
        return [review.split.classes[side.label - 1], *(round(float(edge), 1) for edge in side.box)]

    for rank, each in enumerate(review.suspects, 1):
        place = review.image_name(each.record), each.record.image_id
        score = round(each.detection.score, 4) if each.detection else ""
        head = review.name, rank, each.kind, round(each.suspicion, 4), *place
        yield [*head, *cells(each.annotation), *cells(each.detection), score, ""]


def _line(cells: Sequence[object]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(_as_text(cell) if isinstance(cell, str) else cell for cell in cells)
    return line.getvalue().removesuffix("\r\n")


def _as_text(cell: str) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula. Some also start a cell after a semicolon."""
    return re.sub(r"(^|[;\t\r\n])(?=\s*[=+\-@])", r"\1'", cell)
