"""Add up the compiler's estimates, and charge for the work that it does not estimate.

docs/performance.md states the rules. They are meant to overcharge, so that hiding work in such ops never pays.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tpu_detection.runtime.offline.chips import Chip
from tpu_detection.runtime.offline.hlo import Computation, Instruction, Module
from tpu_detection.runtime.offline.tracing import stage_in

GATHER_CYCLES_PER_ROW = 30
SCATTER_CYCLES_PER_ROW = 150
SORT_CYCLES_PER_VECTOR = 8
"""A bitonic sort is charged this in each pass, for every 1,024 elements of each operand."""
BANDWIDTH_SHARE = 0.5
LOOP_CYCLES_PER_ROUND = 1000
NMS_ROUNDS_PER_TILE = 32
"""The rounds charged for NMS. The real number depends on the data; benchmarks/nms_rounds.py measures it."""
MATCHING_ROUNDS = 200
"""The rounds charged for Hungarian matching. benchmarks/matching_rounds.py measures the real number."""

_NO_WORK = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier"}
_EXCHANGES = ("all-", "collective-", "reduce-scatter", "ragged-all-to-all", "send", "recv")
# These only tell the compiler something about a buffer.
_NO_WORK_CALLS = {"AllocateBuffer", "ConcatBitcast", "AssumeGatherIndicesInBound"}


class Cost(NamedTuple):
    stage: str
    kind: str
    """`estimate` for the compiler's own figure, and otherwise the rule that charged it."""
    cycles: float
    instruction: Instruction


class Exchange(NamedTuple):
    """An instruction that moves data between chips."""

    kind: str
    bytes: int


def exchanges_of(module: Module) -> list[Exchange]:
    """Return the module's collective ops. One inside a loop counts once."""
    return [
        Exchange(each.opcode.removesuffix("-done"), each.result_bytes)
        for computation in module.computations.values()
        for each in computation.values()
        if each.opcode.startswith(_EXCHANGES) and not each.opcode.endswith("-start")
    ]


def costs_of(module: Module, chip: Chip) -> list[Cost]:
    return list(_walk(module, module.entry, chip, rounds=1, outer_stage=None))


def _walk(module: Module, computation: Computation, chip: Chip, rounds: int, outer_stage: str | None) -> Iterator[Cost]:
    stages = _stages(module, computation)
    for instruction in computation.values():
        stage = outer_stage or stages.get(instruction.name, "other")
        if instruction.opcode == "while":
            total = rounds * _rounds(module, instruction)
            yield Cost(stage, "loop", total * LOOP_CYCLES_PER_ROUND, instruction)
            for part in ("condition", "body"):
                yield from _walk(module, module.computations[instruction.text(part)], chip, total, stage)
            continue
        if instruction.opcode in ("call", "conditional"):
            for name in re.findall(r"%([^\s,}]+)", instruction.attributes):
                yield from _walk(module, module.computations.get(name, {}), chip, rounds, stage)
            continue
        if (estimate := instruction.estimated_cycles) is not None:
            yield Cost(stage, "estimate", estimate, instruction)
            if rounds > 1:
                yield Cost(stage, "loop", estimate * (rounds - 1), instruction)
        for kind, cycles in _charges(module, instruction, computation, chip):
            yield Cost(stage, kind, cycles * rounds, instruction)


def _charges(module: Module, instruction: Instruction, owner: Computation, chip: Chip) -> Iterator[tuple[str, float]]:
    def moving(size: int) -> float:
        return size / (chip.bytes_per_cycle * BANDWIDTH_SHARE)

    charges = []
    for inner, scope in module.fused(instruction, owner):
        if inner.opcode == "gather":
            result = inner.results[0]
            rows = math.prod(result.shape) // math.prod(inner.numbers("slice_sizes"))
            charges.append(("gather", rows * GATHER_CYCLES_PER_ROW + moving(2 * result.bytes)))
        elif inner.opcode == "scatter":
            updates = scope[inner.operands[-1]].results[0]
            rows = math.prod(updates.shape) // math.prod(
                updates.shape[axis] for axis in inner.numbers("update_window_dims")
            )
            charges.append(("scatter", rows * SCATTER_CYCLES_PER_ROW + moving(3 * updates.bytes + inner.result_bytes)))
        elif inner.opcode == "sort":
            charges.append(("sort", _sort_cycles(inner) + moving(2 * inner.result_bytes)))
    yield from charges

    if charges or instruction.estimated_cycles is not None or _does_no_work(instruction):
        return
    if instruction.opcode.endswith("-done"):
        yield "prefetch", instruction.result_bytes / chip.bytes_per_cycle
    else:
        size = instruction.result_bytes + sum(owner[name].result_bytes for name in instruction.operands)
        yield "custom call" if instruction.opcode == "custom-call" else "data movement", moving(size)


def _does_no_work(instruction: Instruction) -> bool:
    """True if the instruction is free. An asynchronous transfer is charged at its `-done`, not at its `-start`."""
    if instruction.opcode in _NO_WORK or instruction.opcode.endswith("-start"):
        return True
    return instruction.text("custom_call_target") in _NO_WORK_CALLS


def _sort_cycles(sort: Instruction) -> float:
    shape = sort.results[0].shape
    length = shape[sort.numbers("dimensions")[0]]
    levels = math.ceil(math.log2(max(length, 2)))
    vectors = math.ceil(math.prod(shape) / length * 2**levels / 1024) * len(sort.results)
    return levels * (levels + 1) / 2 * vectors * SORT_CYCLES_PER_VECTOR


def _rounds(module: Module, loop: Instruction) -> int:
    """Return how many rounds of a loop to charge. A loop that may stop early is charged up to its counter's bound."""
    if "hungarian_assign" in loop.text("op_name"):
        return MATCHING_ROUNDS
    condition = module.computations[loop.text("condition")]
    inside = [inner for each in condition.values() for inner, _ in module.fused(each, condition)]
    bounds = [int(each.arguments) for each in inside if each.opcode == "constant" and each.arguments.isdigit()]
    if any(each.opcode == "compare" for each in inside) and bounds:
        return max(bounds)
    if "nms_keep_mask" in loop.text("op_name"):
        return NMS_ROUNDS_PER_TILE
    raise ValueError(f"The loop {loop.text('op_name') or loop.name} has no known bound, so it cannot be charged.")


def _stages(module: Module, computation: Computation) -> dict[str, str]:
    """Return each instruction's stage. A fusion takes that of its matmul, and an unnamed op that of its first user."""
    stages: dict[str, str] = {}
    for instruction in reversed(computation.values()):
        inside = [inner for inner, _ in module.fused(instruction, computation)]
        for candidates in ([each for each in inside if each.opcode == "convolution"], [instruction], inside):
            if names := Counter(filter(None, (stage_in(each.text("op_name")) for each in candidates))):
                stages[instruction.name] = names.most_common(1)[0][0]
                break
        if instruction.name in stages:
            stages.update(dict.fromkeys(instruction.operands, stages[instruction.name]))
    return stages
