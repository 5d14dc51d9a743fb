"""Write an ONNX graph as Python expressions, as in `graph.Floor(height * 2 + 1)`."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, partialmethod
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 18
_RESULT_TYPES = dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"), "bool")
_RESULT_TYPES |= dict.fromkeys(("ArgMax", "NonZero", "Shape", "Size"), "int64")
_OF_ONE_TYPE = {"Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Clip", "Range", "Where", "Concat", *_RESULT_TYPES}
"""In these ops a Python number takes the type of the last value beside it."""


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of a graph. Its operators add nodes to the innermost graph that is being built."""

    graph: "Graph"
    name: str
    dtype: str

    def _apply(self, op: str, other: Any, *, flipped: bool = False) -> "Value":
        return self.graph.op(op, *((other, self) if flipped else (self, other)))

    __add__, __radd__ = partialmethod(_apply, "Add"), partialmethod(_apply, "Add", flipped=True)
    __sub__, __rsub__ = partialmethod(_apply, "Sub"), partialmethod(_apply, "Sub", flipped=True)
    __mul__, __rmul__ = partialmethod(_apply, "Mul"), partialmethod(_apply, "Mul", flipped=True)
    __truediv__, __rtruediv__ = partialmethod(_apply, "Div"), partialmethod(_apply, "Div", flipped=True)
    __gt__, __lt__ = partialmethod(_apply, "Greater"), partialmethod(_apply, "Less")
    __le__ = partialmethod(_apply, "LessOrEqual")

    def __getitem__(self, index: Any) -> "Value":
        """Index the first axis by a number, a list or a value."""
        return self.graph.Gather(self, index)

    def to(self, dtype: str) -> "Value":
        """Cast. A cast to integers rounds towards zero."""
        return self.graph.op("Cast", self, dtype=dtype, to=_element_type(dtype))

    def unsqueeze(self, *axes: int) -> "Value":
        return self.graph.Unsqueeze(self, list(axes))


class Graph:
    """This collects nodes. Each ONNX op is a method, whose keyword arguments are the op's attributes."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.known_shapes: list[onnx.ValueInfoProto] = []
        """Declarations of values whose shape a runtime could not infer."""
        self.initializers: dict[str, onnx.TensorProto] = {}
        self._numbers: Iterator[int] = itertools.count()

    def __getattr__(self, op: str) -> Callable[..., Value]:
        return partial(self.op, op)

    def new_name(self, kind: str) -> str:
        return f"{kind}.{next(self._numbers)}"

    def op(self, op: str, *inputs: Any, dtype: str | None = None, **attributes: Any) -> Value:
        """Add a node. Numbers, lists and arrays among `inputs` become constants."""
        shared = [each.dtype for each in inputs if isinstance(each, Value) and op in _OF_ONE_TYPE][-1:]
        values = [each if isinstance(each, Value) else self.constant(each, *shared) for each in inputs]
        name = self.new_name(op)
        self.nodes.append(helper.make_node(op, [each.name for each in values], [name], name, **attributes))
        return Value(self, name, dtype or _RESULT_TYPES.get(op) or values[op == "Where"].dtype)

    def constant(self, content: Any, dtype: str | None = None) -> Value:
        array, name = np.asarray(content, dtype), self.new_name("constant")
        self.initializers[name] = numpy_helper.from_array(array, name)
        return Value(self, name, array.dtype.name)

    def name_as(self, value: Value, name: str) -> None:
        self.nodes.append(helper.make_node("Identity", [value.name], [name]))

    def loop(self, count: Value, body: Callable[..., Sequence[Value]], *carried: Value) -> list[Value]:
        """Run `body(index, *carried)` for each index below `count`.

        It returns the next `carried`, and then any values to stack. The results are the last `carried` and the stacks.
        """
        index, going, *own = (
            Value(self, self.new_name("loop"), dtype) for dtype in ("int64", "bool", *(each.dtype for each in carried))
        )
        inputs = [declared(index.name, index.dtype, ()), declared(going.name, going.dtype, ())]
        inputs += [declared(each.name, each.dtype) for each in own]
        inner, (_, *results) = self._subgraph(lambda: [going, *body(index, *own)], inputs)
        return self._control(
            "Loop", [count.name, self.constant(True).name, *(each.name for each in carried)], results, body=inner
        )

    def branch(self, condition: Value, yes: Callable[[], Sequence[Value]], no: Callable[[], Sequence[Value]]) -> Any:
        """Return the results of `yes` where `condition` holds, and otherwise those of `no`. Only one of them runs."""
        (first, results), (second, _) = self._subgraph(yes, []), self._subgraph(no, [])
        return self._control("If", [condition.name], results, then_branch=first, else_branch=second)

    def _subgraph(
        self, build: Callable[[], Sequence[Value]], inputs: Sequence[onnx.ValueInfoProto]
    ) -> tuple[onnx.GraphProto, list[Value]]:
        outer, self.nodes, self.known_shapes = (self.nodes, self.known_shapes), [], []
        results = [self.Identity(each) for each in build()]
        outputs = [declared(each.name, each.dtype) for each in results]
        inner = helper.make_graph(self.nodes, self.new_name("graph"), inputs, outputs, value_info=self.known_shapes)
        self.nodes, self.known_shapes = outer
        return inner, results

    def _control(self, op: str, inputs: Sequence[str], like: Sequence[Value], **graphs: Any) -> list[Value]:
        results = [Value(self, self.new_name(op), each.dtype) for each in like]
        self.nodes.append(helper.make_node(op, inputs, [each.name for each in results], **graphs))
        return results


def declared(name: str, dtype: str, shape: Sequence[int | str] | None = None, meaning: str = "") -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _element_type(dtype), shape, meaning)


def _element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
