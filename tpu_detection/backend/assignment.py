"""One round of the Hungarian method, written once for torch's tensors and for XLA's graph builder.

There are M independent problems, each with N columns and at most N rows. Every array is [M, N], and a number that a
problem has once is repeated along its columns. N stands for "none".

A row without a column starts a Dijkstra search for the cheapest path to a free column, which then is walked back so
that each row on it moves up. A round is one step of that search, one step of that walk, or both. Problems do not wait
for one another between rows, so the batch takes as many rounds as its slowest problem.
"""

import math
from typing import Any, NamedTuple, Protocol


class Arrays(Protocol):
    """What a round needs besides arithmetic, comparisons, `&` and `|`."""

    columns: Any
    """Each element's column."""
    waiting: Any
    """Whether the row of that number began without a column."""

    def full(self, value: float) -> Any:
        """int32 for an int, and float32 for a float."""

    def where(self, condition: Any, chosen: Any, other: Any) -> Any: ...

    def negated(self, flags: Any) -> Any: ...

    def least(self, values: Any) -> Any:
        """Each problem's minimum."""

    def costs_of(self, row: Any) -> Any:
        """Those of one row of each problem. Any row will do for N."""


class Search(NamedTuple):
    owner: Any
    """The row that has each column."""
    price: Any
    """Each column's dual variable. A row's own follows from its column, so it is not stored."""
    root: Any
    """The row that the search began at."""
    at: Any
    """The column that the search or the walk has reached."""
    distance: Any
    came_from: Any
    visited: Any
    walking: Any


def first_search(arrays: Arrays, owner: Any, count: int) -> Search:
    none, never = arrays.full(count), arrays.columns < arrays.full(0)
    root = arrays.least(arrays.where(arrays.waiting, arrays.columns, none))
    return Search(owner, arrays.full(0.0), root, none, arrays.full(math.inf), none, never, never)


def next_round(arrays: Arrays, search: Search, count: int) -> Search:
    owner, price, root, at, distance, came_from, visited, walking = search
    where, least, negated, columns = arrays.where, arrays.least, arrays.negated, arrays.columns
    none, far = arrays.full(count), arrays.full(math.inf)

    def owner_of(column: Any) -> Any:
        return where(column == none, root, least(where(columns == column, owner, none)))

    searching = (root < none) & negated(walking)
    reduced = arrays.costs_of(owner_of(at)) - price
    offset = where(at == none, arrays.full(0.0), least(where(columns == at, distance - reduced, far)))
    closer = searching & negated(visited) & (reduced + offset < distance)
    distance, came_from = where(closer, reduced + offset, distance), where(closer, at, came_from)

    # Of equally near columns a free one ends the search at once.
    unvisited = where(visited, far, distance)
    shortest = least(unvisited)
    nearest = least(where(unvisited <= shortest, where(owner == none, columns, columns + none), none + none))
    arrived = searching & (nearest < none)
    price = where(arrived & visited, price + (distance - shortest), price)
    at = where(searching, where(arrived, nearest, nearest - none), at)
    visited, walking = visited | (columns == at), walking | arrived

    before = least(where(columns == at, came_from, none))
    owner = where(walking & (columns == at), owner_of(before), owner)
    done = walking & (before == none)
    root = where(done, least(where(arrays.waiting & (columns > root), columns, none)), root)
    at, distance = where(walking, before, at), where(done, far, distance)
    return Search(owner, price, root, at, distance, came_from, visited & negated(done), walking & negated(done))
