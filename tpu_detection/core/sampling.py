"""Take a few items that stand for many."""

from collections.abc import Sequence
from typing import TypeVar

Item = TypeVar("Item")


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """Up to `most` of the items, from all over."""
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]
