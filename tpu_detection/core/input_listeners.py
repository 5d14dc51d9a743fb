"""Lets the code that feeds a program tell an open audit what it fed."""

from collections.abc import Callable
from typing import Any

listeners: list[Callable[[Any], None]] = []


def note_inputs(inputs: Any) -> None:
    """inputs: a nest of tensors, whose keys and field names become their names."""
    for listener in listeners:
        listener(inputs)
