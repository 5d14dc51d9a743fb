"""Shorthand for XLA's graph builder, which is the only sound way to a while loop in torch_xla 2.9.

Its operators do not broadcast, and rows are the first axis throughout.
"""

from collections.abc import Callable, Sequence

from torch_xla.core import xla_builder
from torch_xla.core.xla_builder import Op, Type


def loop(state: Sequence[Op], condition: Callable[..., Op], body: Callable[..., Op]) -> Op:
    return state[0].mkwhile(state, Op.wrap_function(condition), Op.wrap_function(body))


def repeat(times: int, state: Sequence[Op], body: Callable[..., Sequence[Op]]) -> Op:
    """Run `state = body(round, *state)` that many times, and return the first of the state."""

    def counted(number: Op, *state: Op) -> Op:
        return Op.tuple([number + integer(number, 1), *body(number, *state)])

    final = loop([integer(state[0], 0), *state], lambda number, *_: number < integer(number, times), counted)
    return final.get_tuple_element(1)


def integer(like: Op, value: int) -> Op:
    return Op.scalar(like.builder(), value, dtype=Type.S32)


def iota(like: Op, shape: Sequence[int], axis: int) -> Op:
    return Op.iota(like.builder(), xla_builder.mkshape(Type.S32, shape), axis)


def spread(per_row: Op, like: Op) -> Op:
    return per_row.broadcast_in_dim(like.shape().sizes, [0])


def any_of(flags: Op, axes: Sequence[int]) -> Op:
    return flags.reduce(Op.scalar(flags.builder(), False, dtype=Type.PRED), Op.__or__, axes)


def negated(flags: Op) -> Op:
    return flags.__not__()
