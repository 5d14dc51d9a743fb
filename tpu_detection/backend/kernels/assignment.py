"""The Hungarian method as one while loop, which runs for as many rounds as the costs need.

There are M independent problems, each with N columns and at most N rows. Every array is [M, N], so a scalar of a
problem is repeated along its columns. The index N means "none".

Each unassigned row starts a Dijkstra search for the shortest augmenting path to a free column. The path is then walked
backwards, reassigning each row on it. A round is one step of that search, one step of that walk, or both. Problems do
not wait for one another between rows, so the batch takes as many rounds as its slowest problem.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from tpu_detection.backend.kernels.graph import Array, Graph


class Search(NamedTuple):
    owner: Array
    """The row that each column is assigned to."""
    price: Array
    """Each column's dual variable. A row's dual follows from its column's, so it is not stored."""
    root: Array
    """The row that the search began at."""
    at: Array
    """The column that the search or the walk has reached."""
    distance: Array
    came_from: Array
    visited: Array
    walking: Array


def hungarian_assign(graph: Graph, costs: Array, waiting: Array, owner: Array) -> Array:
    """Assign the unassigned rows, marked in `waiting`, and return the completed `owner`. costs: [M, rows, N]."""
    shape = graph.shape(waiting)

    def unfinished(graph: Graph, search: Search) -> Array:
        return graph.reduce(search.root < graph.full_like(search.root, shape[1]), "or", [0, 1])

    def step(graph: Graph, _: Array, costs: Array, waiting: Array, *state: Array) -> Sequence[Array]:
        search = next_round(graph, costs, waiting, Search(*state))
        return [unfinished(graph, search), costs, waiting, *search]

    none, never = graph.full_like(owner, shape[1]), graph.full_like(waiting, False)
    zero, far = (graph.full(shape, value, torch.float32) for value in (0, torch.inf))
    root = _least(graph, graph.where(waiting, graph.iota(shape, 1), none))
    search = Search(owner, zero, root, none, far, none, never, never)
    return graph.loop(lambda _, more, *rest: more, step, [unfinished(graph, search), costs, waiting, *search])[3]


def next_round(graph: Graph, costs: Array, waiting: Array, search: Search) -> Search:
    owner, price, root, at, distance, came_from, visited, walking = search
    where, negated, least, shape = graph.where, graph.negated, partial(_least, graph), graph.shape(waiting)
    columns, none, far = graph.iota(shape, 1), graph.full_like(owner, shape[1]), graph.full_like(price, torch.inf)

    def owner_of(column: Array) -> Array:
        return where(column == none, root, least(where(columns == column, owner, none)))

    searching = (root < none) & negated(walking)
    reduced = _costs_of(graph, costs, owner_of(at)) - price
    offset = where(at == none, graph.full_like(price, 0), least(where(columns == at, distance - reduced, far)))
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
    root = where(done, least(where(waiting & (columns > root), columns, none)), root)
    at, distance = where(walking, before, at), where(done, far, distance)
    return Search(owner, price, root, at, distance, came_from, visited & negated(done), walking & negated(done))


def _least(graph: Graph, values: Array) -> Array:
    return graph.spread(graph.reduce(values, "min", [1]), values)


def _costs_of(graph: Graph, costs: Array, row: Array) -> Array:
    """Return the costs of one row of each problem. For the index N, any row may be returned."""
    shape = graph.shape(row)
    # The row is read twice. With one index a problem, SPMD does not see that each chip reads only its own costs.
    twice = graph.broadcast(graph.slice(row, 0, 1, 1), [shape[0], 2], [0, 1])
    return graph.reshape(graph.slice(graph.gather_rows(costs, twice), 0, 1, 1), shape)
