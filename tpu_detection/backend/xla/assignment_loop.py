"""The Hungarian method as one XLA while loop, which runs for as many rounds as the costs need."""

from torch_xla.core import xla_op_registry
from torch_xla.core.xla_builder import Op, Type

from tpu_detection.backend.assignment import Search, first_search, next_round
from tpu_detection.backend.xla.builder import any_of, integer, iota, loop, negated, spread
from tpu_detection.backend.xla.row_gather import gather_rows


class _Arrays:
    negated = staticmethod(negated)

    def __init__(self, costs: Op, waiting: Op) -> None:
        self._costs, self._shape = costs, waiting.shape().sizes
        self.waiting, self.columns = waiting, iota(waiting, self._shape, 1)

    def full(self, value: float) -> Op:
        dtype = Type.S32 if isinstance(value, int) else Type.F32
        return Op.scalar(self.waiting.builder(), value, dtype=dtype).broadcast(self._shape)

    def where(self, condition: Op, chosen: Op, other: Op) -> Op:
        return condition.select(chosen, other)

    def least(self, values: Op) -> Op:
        is_whole = values.shape().dtype == Type.S32
        most = Op.scalar(values.builder(), 2**31 - 1 if is_whole else float("inf"), dtype=values.shape().dtype)
        return spread(values.reduce(most, Op.min, [1]), values)

    def costs_of(self, row: Op) -> Op:
        # The row is read twice. With one index a problem, SPMD does not see that each chip reads only its own costs.
        twice = row.slice_in_dim(0, 1, 1).broadcast_in_dim([self._shape[0], 2], [0, 1])
        return gather_rows(self._costs, twice).slice_in_dim(0, 1, 1).reshape(self._shape)


def _assign(costs: Op, waiting: Op, owner: Op) -> Op:
    count = waiting.shape().sizes[1]

    def unfinished(search: Search) -> Op:
        return any_of(search.root < integer(search.root, count).broadcast(search.root.shape().sizes), [0, 1])

    def step(_: Op, costs: Op, waiting: Op, *state: Op) -> Op:
        search = next_round(_Arrays(costs, waiting), Search(*state), count)
        return Op.tuple([unfinished(search), costs, waiting, *search])

    search = first_search(_Arrays(costs, waiting), owner, count)
    return loop([unfinished(search), costs, waiting, *search], lambda more, *_: more, step).get_tuple_element(3)


assign = xla_op_registry.register("hungarian_assign", _assign)
