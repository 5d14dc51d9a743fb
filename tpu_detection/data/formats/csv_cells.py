"""Cells that hold all of an image's boxes, or the classes that go with them."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from tpu_detection.data.formats.object_fields import entries
from tpu_detection.data.formats.table_reading import is_empty
from tpu_detection.data.reading.problems import Fault, show

_NUMBER = re.compile(r"[-+]?\.?\d[\d.]*([eE][-+]?\d+)?")
_NUMPY = re.compile(r"np\.\w+\(([^()]*)\)|\b(?:array|tensor)(?=\()|,\s*dtype=[\w.]+")
"""The wrappers that pandas writes around NumPy's numbers."""
_WORD = re.compile(r"[^\s,;|\[\]()'\"]+")


def objects_in(cell: str, column: str, given: Mapping[str, str]) -> list[dict[str, Any]]:
    """Return a record for each box in a cell. Four bare numbers are stored under the column's name."""
    if is_empty(cell) or cell.casefold() == "no_box":
        return []
    text = _NUMPY.sub(r"\1", cell)
    if "{" in text:
        if (value := _literal(text)) is None:
            raise Fault("A cell of objects is neither JSON nor a Python list", "Write it as JSON", show(cell))
        return entries(value, given)
    if len(words := _WORD.findall(text)) == 4:
        return [{column: words}]
    found = []
    for words in filter(None, map(_WORD.findall, re.split(r"[;|\n\[\]()]", text))):
        places = [index for index, word in enumerate(words) if not _NUMBER.fullmatch(word)]
        if len(words) == 4:
            found.append({column: words})
        elif len(words) % 5 == 0 and places in ([*range(0, len(words), 5)], [*range(4, len(words), 5)]):
            numbers = [word for word in words if _NUMBER.fullmatch(word)]
            found += [{column: numbers[4 * n : 4 * n + 4], "class": words[place]} for n, place in enumerate(places)]
        else:
            remedy = "Write four numbers a box, with semicolons between the boxes, and the classes in another column"
            raise Fault("A cell's numbers could be boxes, classes, confidences or an outline", remedy, show(cell))
    return found


def has_a_class_a_word(cells: Sequence[tuple[str, int]]) -> bool:
    """True if spaces separate a table's classes. Each cell comes with the number of its row's boxes."""
    if all(count == 1 for _, count in cells) or any(
        len(cell.split()) != count or re.search(r"[;|,\[]", cell) for cell, count in cells
    ):
        return False
    words = [cell.split() for cell, _ in cells]
    if len(set(map(len, words))) == 1 and all(len({*each}) == len(each) and not each[0].isdecimal() for each in words):
        remedy = "Write a class for each box, with semicolons between them"
        raise Fault("A row's words could be one class, or a class for each box", remedy, show(cells[0][0]))
    return True


def classes_in(cell: str, count: int, by_word: bool) -> list[Any]:
    """Return the class of each of `count` boxes. `by_word` says that spaces separate the classes."""
    names: Any
    if cell.startswith("[") and cell.endswith("]"):
        if not isinstance(names := _literal(cell), list) or len(names) != count:
            # NumPy writes no commas, and Python would join its strings.
            names = list(map("".join, re.findall(r"'([^']*)'|\"([^\"]*)\"|([^\s,]+)", cell[1:-1])))
    elif by_word:
        names = cell.split()
    elif count == 1 or len(names := re.split(r"[;|,]", cell)) == 1:
        is_one_name = sum(bool(_NUMBER.fullmatch(word)) for word in cell.split()) < 4
        names = [cell] * count if is_one_name else cell.split()
    if len(names) != count:
        remedy = "Give one class, or one for each box, or name another column with --columns class=NAME"
        raise Fault("A row's classes are not as many as its boxes", remedy, f"{show(cell)} for {count}")
    return names


def _literal(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # The round trip makes lists of tuples, and refuses what JSON cannot hold.
            return json.loads(json.dumps(parse(text)))
    return None
