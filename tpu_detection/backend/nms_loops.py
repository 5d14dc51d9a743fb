"""NMS as XLA while loops, which run for as many rounds as the boxes need without leaving the device.

They use XLA's builder because `torch.while_loop` gives wrong results in torch_xla 2.9.
Every operand is [M, N]: M independent rows of N boxes.
"""

from collections.abc import Callable, Sequence

from torch_xla.core import xla_builder, xla_op_registry
from torch_xla.core.xla_builder import Op, Type


def _keep_mask(keep: Op, *columns: Op, threshold: float, tile: int) -> Op:
    """Greedy NMS over boxes sorted by score, one tile at a time. N is a multiple of `tile`.

    columns: x1, y1, x2, y2 and the group.
    """
    rows, count = keep.shape().sizes

    def settle_tile(start: Op, keep: Op, *columns: Op) -> Op:
        corner = [_int(start, 0), start]
        own = [column.dynamic_slice(corner, [rows, tile]) for column in columns]
        candidates = keep.dynamic_slice(corner, [rows, tile])
        kept = _fixed_point(candidates, _suppresses(own, own, _int(start, 0), threshold))
        keep = keep.dynamic_update_slice(kept, corner)
        keep = keep & _not(_suppressed_by(kept, _suppresses(own, columns, start, threshold)))
        return Op.tuple([start + _int(start, tile), keep, *columns])

    state = [_int(keep, 0), keep, *columns]
    return _loop(state, lambda start, *_: start < _int(start, count), settle_tile).get_tuple_element(1)


def _fixed_point(candidates: Op, suppresses: Op) -> Op:
    """Iterate "a box is kept if no kept box before it overlaps it". Round k settles the first k boxes at least."""

    def refine(_: Op, kept: Op, candidates: Op, suppresses: Op) -> Op:
        refined = candidates & _not(_suppressed_by(kept, suppresses))
        return Op.tuple([_any(refined != kept, [0, 1]), refined, candidates, suppresses])

    state = [_any(candidates, [0, 1]), candidates, candidates, suppresses]
    return _loop(state, lambda changed, *_: changed, refine).get_tuple_element(1)


def _top_indices(scores: Op, *columns: Op, threshold: float, limit: int) -> Op:
    """Take the best box and drop those that it suppresses, `limit` times. Returns [M, limit], N past the end.

    scores: -inf for a box that is no candidate.
    """
    rows, count = scores.shape().sizes

    def take_best(slot: Op, _: Op, chosen: Op, scores: Op, *columns: Op) -> Op:
        dropped = scores.scalar_like(float("-inf"))
        position = _iota(scores, [rows, count], 1)
        is_best = (scores == _spread(_row_max(scores), scores)) & (scores > dropped)
        first = is_best.select(position, position.scalar_like(count)).reduce(_int(slot, count), Op.min, [1])
        is_first = position == _spread(first, scores)
        best = [_spread(_row_max(is_first.select(column, dropped)), scores) for column in columns]
        scores = (is_first | _overlaps(best, columns, threshold)).select(dropped, scores)
        chosen = chosen.dynamic_update_slice(first.reshape([rows, 1]), [_int(slot, 0), slot])
        return Op.tuple([slot + _int(slot, 1), _any(scores > dropped, [0, 1]), chosen, scores, *columns])

    def has_more(slot: Op, any_left: Op, *_: Op) -> Op:
        return (slot < _int(slot, limit)) & any_left

    any_left = Op.scalar(scores.builder(), True, dtype=Type.PRED)
    state = [_int(scores, 0), any_left, _int(scores, count).broadcast([rows, limit]), scores, *columns]
    return _loop(state, has_more, take_best).get_tuple_element(2)


def _suppresses(tile: Sequence[Op], boxes: Sequence[Op], start: Op, threshold: float) -> Op:
    """[M, T, N]: box t of a tile that begins at `start` comes before box n, and overlaps it."""
    shape = [*tile[0].shape().sizes, boxes[0].shape().sizes[1]]
    first = [column.broadcast_in_dim(shape, [0, 1]) for column in tile]
    second = [column.broadcast_in_dim(shape, [0, 2]) for column in boxes]
    in_order = _iota(start, shape, 1) + start.broadcast(shape) < _iota(start, shape, 2)
    return in_order & _overlaps(first, second, threshold)


def _suppressed_by(kept: Op, suppresses: Op) -> Op:
    return _any(kept.broadcast_in_dim(suppresses.shape().sizes, [0, 1]) & suppresses, [1])


def _overlaps(a: Sequence[Op], b: Sequence[Op], threshold: float) -> Op:
    zero = a[0].zeros_like()

    def area(width: Op, height: Op) -> Op:
        # The last max keeps the product out of a fused multiply-add, whose rounding would flip exact ties.
        return (width.max(zero) * height.max(zero)).max(zero)

    shared = area(a[2].min(b[2]) - a[0].max(b[0]), a[3].min(b[3]) - a[1].max(b[1]))
    union = area(a[2] - a[0], a[3] - a[1]) + area(b[2] - b[0], b[3] - b[1]) - shared
    return (shared / union > zero.scalar_like(threshold)) & (a[4] == b[4])


def _loop(state: Sequence[Op], condition: Callable[..., Op], body: Callable[..., Op]) -> Op:
    return state[0].mkwhile(state, Op.wrap_function(condition), Op.wrap_function(body))


def _int(like: Op, value: int) -> Op:
    return Op.scalar(like.builder(), value, dtype=Type.S32)


def _iota(like: Op, shape: Sequence[int], axis: int) -> Op:
    return Op.iota(like.builder(), xla_builder.mkshape(Type.S32, shape), axis)


def _spread(per_row: Op, like: Op) -> Op:
    return per_row.broadcast_in_dim(like.shape().sizes, [0])


def _row_max(values: Op) -> Op:
    return values.reduce(Op.scalar(values.builder(), float("-inf"), dtype=values.shape().dtype), Op.max, [1])


def _any(flags: Op, axes: Sequence[int]) -> Op:
    return flags.reduce(Op.scalar(flags.builder(), False, dtype=Type.PRED), Op.__or__, axes)


def _not(flags: Op) -> Op:
    return flags.__not__()


keep_mask = xla_op_registry.register("nms_keep_mask", _keep_mask)
top_indices = xla_op_registry.register("nms_top_indices", _top_indices)
