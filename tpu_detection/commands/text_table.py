"""Align the cells of a table for a terminal."""

import unicodedata
from collections.abc import Sequence

from tpu_detection.data.reading.problems import printable


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a table's lines, with the first column to the left and the others to the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        others = (gap + cell for gap, cell, width in zip(gaps[1:], row[1:], widths[1:], strict=True) if width)
        lines.append("  ".join([row[0] + gaps[0], *others]).rstrip())
    return lines


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF") for char in text)
