"""NMS as XLA while loops, which run for as many rounds as the boxes need without leaving the device.

There are M independent rows of N boxes. `columns` are their x1, y1, x2, y2, area and group, [M, N] each.
"""

from collections.abc import Sequence

from torch_xla.core import xla_op_registry
from torch_xla.core.xla_builder import Op, Type

from tpu_detection.backend.quotient import SPLIT, corrected_quotient
from tpu_detection.backend.xla.builder import any_of, integer, iota, loop, negated, repeat, spread

TILE = 256
"""The boxes that are settled at a time. Memory is TILE x N rather than N x N."""
WORD = 32


def _keep_mask(boxes: Op, valid: Op, groups: Op, threshold: float) -> Op:
    """Greedy NMS over boxes sorted by score, one tile at a time."""
    rows, count = valid.shape().sizes
    tile = min(TILE, -(-count // WORD) * WORD)
    tiles = -(-count // tile)

    def padded(column: Op) -> Op:
        zero = Op.scalar(column.builder(), 0, dtype=column.shape().dtype)
        return column.pad(zero, [[0, 0, 0], [0, tiles * tile - count, 0]])

    def settle_tile(number: Op, keep: Op, *columns: Op) -> Sequence[Op]:
        zero, start = integer(number, 0), number * integer(number, tile)
        candidates, *own = (each.dynamic_slice([zero, start], [rows, tile]) for each in (keep, *columns))
        kept = _fixed_point(candidates, _suppresses(own, own, zero, threshold))
        keep = keep.dynamic_update_slice(kept, [zero, start])
        return [keep & negated(_suppressed_by(kept, _suppresses(own, columns, start, threshold))), *columns]

    state = [padded(each) for each in (valid, *_geometry(boxes), groups)]
    return repeat(tiles, state, settle_tile).slice_in_dim(0, count, 1)


def _fixed_point(candidates: Op, suppresses: Op) -> Op:
    """Iterate "a box is kept if no kept box before it overlaps it". Round k settles at least the first k boxes."""

    def refine(_: Op, kept: Op, candidates: Op, rivals: Op) -> Op:
        kept_rivals = rivals & _packed(kept).broadcast_in_dim(rivals.shape().sizes, [0, 1])
        refined = candidates & negated(any_of(kept_rivals != kept_rivals.zeros_like(), [1]))
        return Op.tuple([any_of(refined != kept, [0, 1]), refined, candidates, rivals])

    state = [any_of(candidates, [0, 1]), candidates, candidates, _packed(suppresses)]
    return loop(state, lambda changed, *_: changed, refine).get_tuple_element(1)


def _packed(flags: Op) -> Op:
    """[M, T, ...] flags as the bits of [M, T / 32, ...] integers, so that a round reads a 32nd as much."""
    rows, count, *rest = flags.shape().sizes
    shape = [rows, count // WORD, WORD, *rest]
    bits = flags.reshape(shape).cast(Type.S32) << iota(flags, shape, 2)
    return bits.reduce(integer(flags, 0), Op.__or__, [2])


def _top_indices(boxes: Op, scores: Op, valid: Op, groups: Op, threshold: float, limit: int) -> Op:
    """Take the best box and drop those that it suppresses, `limit` times. Returns [M, limit], N past the end."""
    rows, count = scores.shape().sizes

    def take_best(slot: Op, _: Op, chosen: Op, scores: Op, *columns: Op) -> Op:
        dropped = scores.scalar_like(float("-inf"))
        position = iota(scores, [rows, count], 1)
        is_best = (scores == spread(_row_max(scores), scores)) & (scores > dropped)
        first = is_best.select(position, position.scalar_like(count)).reduce(integer(slot, count), Op.min, [1])
        is_first = position == spread(first, scores)
        best = [spread(_row_max(is_first.select(column, dropped)), scores) for column in columns]
        scores = (is_first | _overlaps(best, columns, threshold)).select(dropped, scores)
        chosen = chosen.dynamic_update_slice(first.reshape([rows, 1]), [integer(slot, 0), slot])
        return Op.tuple([slot + integer(slot, 1), any_of(scores > dropped, [0, 1]), chosen, scores, *columns])

    def has_more(slot: Op, any_left: Op, *_: Op) -> Op:
        return (slot < integer(slot, limit)) & any_left

    scores = valid.select(scores.cast(Type.F32), scores.cast(Type.F32).scalar_like(float("-inf")))
    state = [
        integer(scores, 0),
        any_of(valid, [0, 1]),
        integer(scores, count).broadcast([rows, limit]),
        scores,
    ]
    columns = [each.cast(Type.F32) for each in (*_geometry(boxes), groups)]
    return loop([*state, *columns], has_more, take_best).get_tuple_element(2)


def _geometry(boxes: Op) -> list[Op]:
    """Split here: inside a custom op's kernel, torch_xla lowers a view to a gather of single elements."""
    x1, y1, x2, y2 = (boxes.slice_in_dim(at, at + 1, 2).reshape(boxes.shape().sizes[:2]) for at in range(4))
    return [x1, y1, x2, y2, _area(x2 - x1, y2 - y1)]


def _suppresses(tile: Sequence[Op], boxes: Sequence[Op], start: Op, threshold: float) -> Op:
    """[M, T, N]: box t of a tile that begins at `start` comes before box n, and overlaps it."""
    shape = [*tile[0].shape().sizes, boxes[0].shape().sizes[1]]
    first = [column.broadcast_in_dim(shape, [0, 1]) for column in tile]
    second = [column.broadcast_in_dim(shape, [0, 2]) for column in boxes]
    in_order = iota(start, shape, 1) + start.broadcast(shape) < iota(start, shape, 2)
    return in_order & _overlaps(first, second, threshold)


def _suppressed_by(kept: Op, suppresses: Op) -> Op:
    return any_of(kept.broadcast_in_dim(suppresses.shape().sizes, [0, 1]) & suppresses, [1])


def _overlaps(a: Sequence[Op], b: Sequence[Op], threshold: float) -> Op:
    shared = _area(a[2].min(b[2]) - a[0].max(b[0]), a[3].min(b[3]) - a[1].max(b[1]))
    union = a[4] + b[4] - shared
    if union.shape().dtype == Type.F32:
        iou = corrected_quotient(shared, union, union.scalar_like(1) / union, union.scalar_like(SPLIT))
    else:
        iou = shared / union
    return (iou > shared.scalar_like(threshold)) & (a[5] == b[5])


def _area(width: Op, height: Op) -> Op:
    # The last max also keeps the product out of a fused multiply-add, whose rounding would flip exact ties.
    return (width.max(width.zeros_like()) * height).max(width.zeros_like())


def _row_max(values: Op) -> Op:
    return values.reduce(Op.scalar(values.builder(), float("-inf"), dtype=Type.F32), Op.max, [1])


keep_mask = xla_op_registry.register("nms_keep_mask", _keep_mask)
top_indices = xla_op_registry.register("nms_top_indices", _top_indices)
