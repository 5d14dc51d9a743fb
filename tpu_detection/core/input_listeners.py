"""Let the code that feeds a program report its inputs to a running audit."""

from collections.abc import Callable
from typing import Any

listeners: list[Callable[[Any], None]] = []


def note_inputs(inputs: Any) -> None:
    """Report a nest of tensors to the listeners. Its keys and field names become the tensors' names."""
    for listener in listeners:
        listener(inputs)
