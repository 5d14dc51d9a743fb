"""NMS as while loops, which run for as many rounds as the boxes need without leaving the device.

There are M independent rows of N boxes. `columns` are their x1, y1, x2, y2, area and group, [M, N] each.
"""

from collections.abc import Sequence

import torch

from tpu_detection.backend.kernels.graph import Array, Graph
from tpu_detection.backend.kernels.quotient import SPLIT, corrected_quotient

TILE = 256
"""The number of boxes that are decided at a time. Memory is TILE x N rather than N x N."""
WORD = 32


def nms_keep_mask(graph: Graph, boxes: Array, valid: Array, groups: Array, *, threshold: float) -> Array:
    """Run greedy NMS over boxes sorted by score, one tile at a time, and return the mask of those kept."""
    count = graph.shape(valid)[1]
    tile = min(TILE, -(-count // WORD) * WORD)
    tiles = -(-count // tile)

    def settle_tile(graph: Graph, number: Array, keep: Array, *columns: Array) -> Sequence[Array]:
        start = number * graph.integer(tile)
        candidates, *own = (graph.columns(each, start, tile) for each in (keep, *columns))
        kept = _fixed_point(graph, candidates, _suppresses(graph, own, own, graph.integer(0), threshold))
        keep, rivals = graph.with_columns(keep, start, kept), _suppresses(graph, own, columns, start, threshold)
        suppressed = graph.reduce(graph.broadcast(kept, graph.shape(rivals), [0, 1]) & rivals, "or", [1])
        return [keep & graph.negated(suppressed), *columns]

    state = [graph.pad(each, tiles * tile - count) for each in (valid, *_geometry(graph, boxes), groups)]
    return graph.slice(graph.repeat(tiles, settle_tile, state), 0, count, 1)


def _fixed_point(graph: Graph, candidates: Array, suppresses: Array) -> Array:
    """Iterate "a box is kept if no kept box before it overlaps it". Round k settles at least the first k boxes."""

    def refine(graph: Graph, _: Array, kept: Array, candidates: Array, rivals: Array) -> Sequence[Array]:
        kept_rivals = rivals & graph.broadcast(_packed(graph, kept), graph.shape(rivals), [0, 1])
        refined = candidates & graph.negated(graph.reduce(kept_rivals != graph.full_like(rivals, 0), "or", [1]))
        return [graph.reduce(refined != kept, "or", [0, 1]), refined, candidates, rivals]

    state = [graph.reduce(candidates, "or", [0, 1]), candidates, candidates, _packed(graph, suppresses)]
    return graph.loop(lambda _, changed, *rest: changed, refine, state)[1]


def _packed(graph: Graph, flags: Array) -> Array:
    """Pack [M, T, ...] booleans into [M, T / 32, ...] integers, so that a round reads a 32nd as much."""
    rows, count, *rest = graph.shape(flags)
    shape = [rows, count // WORD, WORD, *rest]
    return graph.reduce(graph.cast(graph.reshape(flags, shape), torch.int32) << graph.iota(shape, 2), "or", [2])


def nms_top_indices(
    graph: Graph, boxes: Array, scores: Array, valid: Array, groups: Array, *, threshold: float, limit: int
) -> Array:
    """Take the best box and drop those that it suppresses, `limit` times. Return [M, limit] indices, padded with N."""
    rows, count = graph.shape(scores)

    def take_best(
        graph: Graph, slot: Array, _: Array, chosen: Array, scores: Array, *columns: Array
    ) -> Sequence[Array]:
        def row_max(values: Array) -> Array:
            return graph.spread(graph.reduce(values, "max", [1]), values)

        dropped, position = graph.full_like(scores, -torch.inf), graph.iota([rows, count], 1)
        is_best = (scores == row_max(scores)) & (scores > dropped)
        first = graph.reduce(graph.where(is_best, position, graph.full_like(position, count)), "min", [1])
        is_first = position == graph.spread(first, scores)
        best = [row_max(graph.where(is_first, column, dropped)) for column in columns]
        scores = graph.where(is_first | _overlaps(graph, best, columns, threshold), dropped, scores)
        chosen = graph.with_columns(chosen, slot, graph.reshape(first, [rows, 1]))
        return [slot + graph.integer(1), graph.reduce(scores > dropped, "or", [0, 1]), chosen, scores, *columns]

    def has_more(graph: Graph, slot: Array, any_left: Array, *_: Array) -> Array:
        return (slot < graph.integer(limit)) & any_left

    scores, *columns = (graph.cast(each, torch.float32) for each in (scores, *_geometry(graph, boxes), groups))
    scores = graph.where(valid, scores, graph.full_like(scores, -torch.inf))
    state = [graph.integer(0), graph.reduce(valid, "or", [0, 1]), graph.full([rows, limit], count, torch.int32), scores]
    return graph.loop(has_more, take_best, [*state, *columns])[2]


def _geometry(graph: Graph, boxes: Array) -> list[Array]:
    """Split boxes into corners and area. Inside a custom op, torch_xla would lower a tensor view to a slow gather."""
    x1, y1, x2, y2 = (graph.reshape(graph.slice(boxes, at, at + 1, 2), graph.shape(boxes)[:2]) for at in range(4))
    return [x1, y1, x2, y2, _area(graph, x2 - x1, y2 - y1)]


def _suppresses(graph: Graph, tile: Sequence[Array], boxes: Sequence[Array], start: Array, threshold: float) -> Array:
    """Return [M, T, N]: whether box t of the tile that begins at `start` comes before box n, and overlaps it."""
    shape = [*graph.shape(tile[0]), graph.shape(boxes[0])[1]]
    first = [graph.broadcast(column, shape, [0, 1]) for column in tile]
    second = [graph.broadcast(column, shape, [0, 2]) for column in boxes]
    in_order = graph.iota(shape, 1) + graph.broadcast(start, shape, []) < graph.iota(shape, 2)
    return in_order & _overlaps(graph, first, second, threshold)


def _overlaps(graph: Graph, a: Sequence[Array], b: Sequence[Array], threshold: float) -> Array:
    width, height = (graph.minimum(a[at + 2], b[at + 2]) - graph.maximum(a[at], b[at]) for at in (0, 1))
    shared = _area(graph, width, height)
    union = a[4] + b[4] - shared
    if graph.dtype(union) == torch.float32:
        iou = corrected_quotient(shared, union, graph.full_like(union, 1) / union, graph.full_like(union, SPLIT))
    else:
        iou = shared / union
    return (iou > graph.full_like(shared, threshold)) & (a[5] == b[5])


def _area(graph: Graph, width: Array, height: Array) -> Array:
    # The last maximum also keeps the multiplication out of a fused multiply-add, whose rounding would flip exact ties.
    zero = graph.full_like(width, 0)
    return graph.maximum(graph.maximum(width, zero) * height, zero)
