"""What a slice makes of Hungarian matching, as far as XLA's CPU compiler can tell. It has the TPU's partitioner."""

import numpy as np
import pytest
import torch

from tpu_detection.core.step_parts import step_part
from tpu_detection.ops import hungarian_match
from tpu_detection.runtime.offline import costs
from tpu_detection.runtime.offline.chips import CHIPS
from tpu_detection.runtime.offline.hlo import parse_module
from tpu_detection.runtime.offline.tracing import trace
from tpu_detection.runtime.offline.worker import partition_as_torch_xla, sharded

xla_client = pytest.importorskip("jaxlib.xla_client")


@pytest.fixture(scope="module")
def matching(xla):
    """One chip's program, of four."""
    from jax._src.compiler import get_compile_options

    inputs = torch.zeros(8, 3, 6, 10).to(xla), torch.ones(8, 1, 6, dtype=torch.bool).to(xla)

    def function():
        with step_part("matching"):
            return hungarian_match(*inputs)

    traced, client = trace(function, [], {}, inputs), xla_client.make_cpu_client(num_devices=4)
    options = get_compile_options(1, 4, np.arange(4)[None])
    partition_as_torch_xla(options)
    devices = xla_client.DeviceList(tuple(client.devices()))
    program = client.compile_and_load(sharded(traced.bytecode, 4, set(traced.batched)), devices, options)
    return parse_module(program.hlo_modules()[0].to_string())


def test_chips_exchange_only_the_flag_that_ends_the_loop(matching):
    assert set(costs.exchanges_of(matching)) == {("all-reduce", 1)}


def test_the_loop_is_charged_for_the_counted_rounds(matching):
    (loop,) = (each for each in costs.costs_of(matching, CHIPS["v5e"]) if each.instruction.opcode == "while")
    assert (loop.stage, loop.cycles) == ("matching", costs.MATCHING_ROUNDS * costs.LOOP_CYCLES_PER_ROUND)
