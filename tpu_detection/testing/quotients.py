"""Find the places in a program where a TPU's inexact division could change a whole number or an equality."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from jaxlib.mlir import ir

from tpu_detection.testing.programs import element_type, kind, opened, operations

_INEXACT_ANYWAY = ("dot", "dot_general", "convolution", "exponential", "log", "logistic", "tanh", "rsqrt")
"""Nothing may rely on the last bit of these, whatever went into them."""
_ROUNDINGS = ("floor", "ceil", "round_nearest_even", "round_nearest_afz")


def fragile_uses(bytecode: bytes) -> list[str]:
    """List each rounding, cast to integer or equality that depends on a quotient. Use `ops.division` there."""
    with opened(bytecode) as module:
        every = list(operations(module))
        flows, functions = defaultdict(list), ir.SymbolTable(module.operation)
        for source, target in (pair for operation in every for pair in _flows(operation, functions)):
            flows[source].append(target)

        inexact = set()
        for division in (each for each in every if kind(each) == "divide" and _is_float(each.result)):
            reached = _reached(division.result, flows)
            if not _is_softmax_or_sigmoid(division) and not _is_corrected(division, reached):
                inexact |= reached
        return [
            f"{kind(each)} of {each.operands[0].type} at {each.location}"
            for each in every
            if _is_fragile(each) and not inexact.isdisjoint(each.operands)
        ]


def _flows(operation: Any, functions: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the pairs of values in which the second inherits the error of the first."""
    operands, results = list(operation.operands), list(operation.results)
    if kind(operation) == "while":
        condition, body = (region.blocks[0] for region in operation.regions)
        for sources in (operands, list(body.operations)[-1].operands):
            for targets in (results, condition.arguments, body.arguments):
                yield from zip(sources, targets, strict=True)
    elif kind(operation) == "func.call":
        body = functions[operation.attributes["callee"].value].entry_block
        yield from zip(operands, body.arguments, strict=True)
        yield from zip(list(body.operations)[-1].operands, results, strict=True)
    elif len(results) > 1 and len(results) == len(operands):
        yield from zip(operands, results, strict=True)
    elif kind(operation) not in _INEXACT_ANYWAY:
        yield from ((operand, result) for operand in operands for result in results if _is_float(result))


def _reached(start: Any, flows: dict[Any, list[Any]]) -> set[Any]:
    reached, pending = {start}, [start]
    while pending:
        new = set(flows[pending.pop()]) - reached
        reached |= new
        pending += new
    return reached


def _made_by(value: Any) -> str:
    return kind(value.owner) if hasattr(value.owner, "name") else "argument"


def _is_softmax_or_sigmoid(division: Any) -> bool:
    """True if the division is part of a softmax or a sigmoid.

    TorchTPU writes both with the reciprocal of a sum of exponentials. torch_xla divides an exponential.
    """
    numerator, divisor = division.operands
    while _made_by(divisor) == "reshape":
        divisor = divisor.owner.operands[0]
    terms = {_made_by(each) for each in divisor.owner.operands} if _made_by(divisor) in ("add", "reduce") else set()
    is_reciprocal_of_exponentials = _made_by(numerator) == "constant" and terms == {"constant", "exponential"}
    return is_reciprocal_of_exponentials or _made_by(numerator) == "exponential"


def _is_corrected(division: Any, reached: set[Any]) -> bool:
    """True if this is the reciprocal in `corrected_quotient`, recognised by its product with its own residual."""
    pending = [division.result]
    while pending:
        for use in pending.pop().uses:
            user = use.owner.operation
            if kind(user) in ("broadcast_in_dim", "reshape"):
                pending.append(user.result)
            elif kind(user) == "multiply":
                other = user.operands[1 - use.operand_number]
                if other in reached and _made_by(other) == "subtract":
                    return True
    return False


def _is_fragile(operation: Any) -> bool:
    if kind(operation) == "compare":
        direction = str(operation.attributes["comparison_direction"])
        tests_for_nan = operation.operands[0] == operation.operands[1]
        return ("EQ" in direction or "NE" in direction) and not tests_for_nan
    return kind(operation) in _ROUNDINGS or (kind(operation) == "convert" and not _is_float(operation.result))


def _is_float(value: Any) -> bool:
    return hasattr(value.type, "element_type") and "f" in element_type(value)
