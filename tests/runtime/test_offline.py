"""The TPU compiler's estimates of programs whose cost is known. Only the tests that call it need libtpu."""

from collections import Counter

import pytest
import torch

from tpu_detection.backend import computed_once
from tpu_detection.core.step_parts import step_part
from tpu_detection.ops.select import take
from tpu_detection.ops.suppression import nms_keep
from tpu_detection.runtime.offline import costs
from tpu_detection.runtime.offline.chips import CHIPS, parse_slice
from tpu_detection.runtime.offline.compiler import compile_for
from tpu_detection.runtime.offline.tracing import stage_in, trace


def compiled(function, chip="v5e"):
    pytest.importorskip("libtpu")
    pytest.importorskip("jaxlib")
    return compile_for(CHIPS[chip], trace(function, [], {}))


@pytest.mark.parametrize("chip", CHIPS)
def test_a_large_matmul_runs_near_the_chips_peak(xla, chip):
    matrix = torch.zeros(4096, 4096, dtype=torch.bfloat16).to(xla)
    result = compiled(lambda: matrix @ matrix, chip)
    assert result.flops == 2 * 4096**3
    ideal = result.flops / CHIPS[chip].flops_per_cycle
    assert ideal <= sum(cost.cycles for cost in result.costs) < 1.25 * ideal


def test_gathers_scatters_sorts_and_loops_are_charged_to_their_stages(xla):
    table, index = torch.zeros(2, 5000, 128).to(xla).requires_grad_(), torch.zeros(2, 700, dtype=torch.int32).to(xla)
    boxes, valid, keys = torch.zeros(2, 1000, 4).to(xla), torch.ones(2, 1000, dtype=torch.bool).to(xla), index + 1

    def function():
        with step_part("rows"):
            total = take(table, index).square().sum()
        with step_part("order"):
            order = keys[:, :128].sort(1).values
        with step_part("nms"):
            keep = nms_keep(boxes, valid, valid, 0.5)
        return torch.autograd.grad(total, table), order, keep

    cycles = Counter()
    all_costs = compiled(function).costs
    for cost in all_costs:
        cycles[cost.stage, cost.kind] += cost.cycles
    assert 1 < cycles["rows", "gather"] / (1400 * costs.GATHER_CYCLES_PER_ROW) < 2
    assert 1 < cycles["rows", "scatter"] / (1400 * costs.SCATTER_CYCLES_PER_ROW) < 2
    assert cycles["order", "sort"] > 28 * costs.SORT_CYCLES_PER_VECTOR
    rounds = [cost.cycles / costs.LOOP_CYCLES_PER_ROUND for cost in all_costs if cost.instruction.opcode == "while"]
    assert rounds == [4, 4 * costs.NMS_ROUNDS_PER_TILE]


def test_a_program_that_is_too_large_reports_the_memory_that_it_needs(xla):
    column = torch.zeros(70_000, 8).to(xla)
    result = compiled(lambda: computed_once(column @ column.T).sum())
    assert result.costs is None
    assert result.memory_bytes == pytest.approx(70_000**2 * 4, rel=0.1)


def test_tracing_gives_an_op_and_its_gradient_the_innermost_scope(xla):
    pytest.importorskip("jaxlib")
    from tpu_detection.testing.programs import kind, opened, operations

    values = torch.zeros(8).to(xla).requires_grad_()

    def function():
        with step_part("outer"):
            with step_part("inner"):
                waves = values.sin()
            total = waves.exp().sum()
        return total, torch.autograd.grad(total, values)

    with opened(trace(function, [], {}).bytecode) as module:
        stages = {kind(each): stage_in(str(each.location)) for each in operations(module)}
    assert [stages[each] for each in ("sine", "cosine", "exponential")] == ["inner", "inner", "outer"]


@pytest.mark.parametrize(
    ("chip", "count", "name"), [("v5e", 1, "v5e:2x2"), ("v5e", 8, "v5e:2x4"), ("v4", 16, "v4:2x2x4")]
)
def test_a_slice_gets_the_smallest_topology_that_holds_it(chip, count, name):
    assert CHIPS[chip].topology(count) == name


@pytest.mark.parametrize(
    ("name", "chips"),
    [("v4-8", 4), ("v5e-8", 8), ("v5litepod-16", 16), ("v5p-8", 4), ("v6e-4", 4), ("v4", 1), ("v5p-384", 192)],
)
def test_slices_count_chips_or_cores_as_google_names_them(name, chips):
    assert parse_slice(name)[1] == chips
