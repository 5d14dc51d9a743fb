"""The cost rules, on a small HLO module that was written for these tests. Its estimates are invented."""

from collections import Counter
from pathlib import Path

import pytest

from tpu_detection.runtime.offline import costs
from tpu_detection.runtime.offline.chips import CHIPS
from tpu_detection.runtime.offline.hlo import parse_module

HLO = Path(__file__).with_name("invented_step.hlo").read_text()
CHIP = CHIPS["v5e"]


def moving(size):
    return size / (CHIP.bytes_per_cycle * costs.BANDWIDTH_SHARE)


def test_each_rule_charges_its_ops_to_their_stage():
    cycles = Counter()
    for cost in costs.costs_of(parse_module(HLO), CHIP):
        cycles[cost.stage, cost.kind] += cost.cycles
    table, rows, nms_rounds = 100 * 8 * 4, 10 * 8 * 4, 4 * costs.NMS_ROUNDS_PER_TILE
    assert cycles == pytest.approx(
        {
            ("backbone", "estimate"): 4e6,  # A fusion belongs to the stage of its matmul.
            ("backbone", "prefetch"): 64 * 64 * 2 / CHIP.bytes_per_cycle,  # An unnamed op goes with its user.
            ("pooling", "gather"): 10 * costs.GATHER_CYCLES_PER_ROW + moving(2 * rows),
            ("pooling", "scatter"): 10 * costs.SCATTER_CYCLES_PER_ROW + moving(3 * rows + table),
            # A bitonic sort pads 100 rows to 128, and takes 28 passes over them.
            ("proposals", "sort"): 28 * costs.SORT_CYCLES_PER_VECTOR + moving(2 * table),
            ("nms", "estimate"): 10,
            ("nms", "loop"): (4 + nms_rounds) * costs.LOOP_CYCLES_PER_ROUND + 10 * (nms_rounds - 1),
            ("matching", "loop"): costs.MATCHING_ROUNDS * costs.LOOP_CYCLES_PER_ROUND,
            ("other", "custom call"): moving(table + 10 * 4),
            ("optimizer", "data movement"): moving(2 * table),
        }
    )


def test_an_asynchronous_exchange_counts_once():
    assert costs.exchanges_of(parse_module(HLO.replace("copy-", "all-gather-"))) == [
        ("all-gather", 64 * 64 * 2),
        ("all-reduce", 100 * 8 * 4),
    ]


def test_a_loop_without_a_known_bound_is_refused():
    with pytest.raises(ValueError, match="search has no known bound"):
        costs.costs_of(parse_module(HLO.replace("nms_keep_mask", "search")), CHIP)


def test_an_unreadable_instruction_is_never_skipped():
    with pytest.raises(ValueError, match="uncounted"):
        parse_module("ENTRY %main () -> f32[] {\n  %x = something new\n}")
