"""No index, count, level or sample position may change with a TPU's arithmetic."""

import pytest
import torch
import torchvision

from tpu_detection import Instances, ops
from tpu_detection.backend import TORCH_TPU
from tpu_detection.models.common.anchors import AnchorGrid
from tpu_detection.models.common.matcher import Matcher, closest_object
from tpu_detection.models.rcnn.keypoints import keypoint_targets
from tpu_detection.ops.division import divide, floor_divide
from tpu_detection.ops.interpolation import Bins
from tpu_detection.ops.pyramid import _levels, level_areas
from tpu_detection.ops.select import positions
from tpu_detection.ops.suppression import nms_top
from tpu_detection.runtime.device import open_device

pytest.importorskip("jaxlib")
from tpu_detection.testing.programs import trace_call
from tpu_detection.testing.quotients import fragile_uses
from tpu_detection.testing.tpu_arithmetic import with_tpu_arithmetic

pytestmark = pytest.mark.usefixtures("chip")
SIDES = torch.arange(1, 401)


def on_tpu(function, *inputs):
    moved = [each.to(open_device("tpu" if TORCH_TPU.chips() else "xla").torch) for each in inputs]
    return with_tpu_arithmetic(lambda: function(*moved))


def assert_same_on_tpu(function, *inputs):
    for found in on_tpu(function, *inputs):
        torch.testing.assert_close(found, function(*inputs), rtol=0, atol=0)


def test_the_mode_does_what_a_tpu_does(chip):
    def probe(numbers, sides, tiny):
        product = numbers[None] @ torch.eye(3, device=chip)
        return product[0], torch.div(sides, 41, rounding_mode="floor"), numbers.log(), (tiny * 0.25).clamp(min=0) * 4

    numbers = torch.tensor([1001.0, 603, 257])
    low, high = on_tpu(probe, numbers, torch.tensor([41, 82, 164], dtype=torch.int32), torch.tensor([2e-38]))
    assert low[0].tolist() == [1000, 604, 256]
    # torch_xla divides integers as floats. TorchTPU uses XLA's integer division, which is exact.
    assert (low[1].tolist(), high[1].tolist()) == ([0, 1, 3] if chip.type == "xla" else [1, 2, 4], [1, 2, 4])
    assert (low[2] < numbers.log()).all() and (high[2] > numbers.log()).all()
    assert low[3] == 0


def test_quotients_are_rounded_as_on_a_cpu(chip):
    assert_same_on_tpu(divide, torch.arange(0.0, 2000)[:, None], SIDES.float())
    generator = torch.Generator().manual_seed(0)
    assert_same_on_tpu(divide, torch.rand(2000, 1, generator=generator) * 1400, SIDES.float())
    pairs = torch.rand(2, 100_000, generator=generator) * 1000 + 1e-3
    for found in on_tpu(divide, *pairs):
        assert (found != pairs[0] / pairs[1]).float().mean() < 1e-3


@pytest.mark.parametrize("divisor", [1, 7, 41, 91, 1203])
def test_floor_division_holds_up_to_its_limit(divisor):
    quotients = torch.cat([torch.arange(-500, 500), min(2**22, 2**31 // divisor) - torch.arange(2, 1000)])
    numerators = (quotients[:, None] * divisor + torch.tensor([-1, 0, 1])).int()
    assert torch.equal(floor_divide(numerators, divisor), numerators // divisor)


def test_anchors_keep_their_place_on_every_grid(chip):
    """Each side is tried as a width and as a height, at the first and last cell of every row."""
    lines = torch.arange(3 * 400)
    indices = torch.stack([torch.cat([lines * side, lines * side + side - 1]) for side in SIDES]).int()

    def locate(*rows):
        return [AnchorGrid(None, side, side, (4, 4)).locate(row) for side, row in enumerate(rows, 1)]

    side = SIDES[:, None]
    for found in on_tpu(locate, *indices):
        found = torch.stack(list(map(torch.stack, found)), 1).long()
        assert torch.equal(found, torch.stack([indices // side**2, indices // side % side, indices % side]))


@pytest.mark.parametrize("bins", [7, 28])
def test_sample_counts_and_positions_hold_for_every_side(chip, bins):
    def sample(length):
        start, size = torch.full_like(length, 0.25), torch.full_like(length, 400)
        adaptive = Bins(start, length, size, bins, -1).weights(positions(400, length))
        return Bins(start, length, size, bins, 3).taps()[0], Bins(start, length, size, bins, 2).taps()[1], adaptive

    lengths = torch.cat([SIDES.float(), SIDES[::8] * 0.999])
    expected = sample(lengths)
    for cells, weights, adaptive in on_tpu(sample, lengths):
        assert torch.equal(cells, expected[0])
        # Only a sample's share of its bin is inexact. A position one bit off would move a weight by up to 3e-5.
        torch.testing.assert_close((weights, adaptive), expected[1:], rtol=1e-6, atol=0)


def test_levels_hold_at_their_boundaries(chip):
    sides = torch.arange(1.0, 1000)
    boxes = torch.stack([sides * 0, sides * 0, sides, sides], -1)
    areas = level_areas(torchvision.ops.MultiScaleRoIAlign(["0"], 7, 2), [2, 3, 4, 5])
    assert_same_on_tpu(lambda boxes: _levels(boxes, areas), boxes)


def test_keypoints_on_a_cells_edge_keep_their_cell(chip):
    sides = SIDES.float()[None, :, None]
    boxes = torch.cat([sides * 0, sides * 0, sides, sides], -1)
    along = torch.arange(401.0).expand(1, 400, -1)
    keypoints = torch.stack([along, along / 2, torch.ones_like(along)], -1)
    assert_same_on_tpu(lambda *inputs: keypoint_targets(*inputs, (56, 56)), keypoints, boxes)


def pairs_that_overlap_by(tenths):
    """[400, 2, 4]: boxes whose IoU is exactly that."""
    zeros, sides = torch.zeros(400), SIDES.float()
    return torch.stack([torch.stack([zeros, zeros, width * sides, sides % 7 + 1], -1) for width in (10, tenths)], 1)


@pytest.mark.parametrize("tenths", [3, 5, 7])
def test_an_overlap_exactly_at_the_threshold_is_decided_alike(chip, tenths):
    def decide(boxes, scores, valid):
        gt = Instances(boxes[:, :1], valid[:, :1])
        return (
            ops.padded_nms(boxes, scores, tenths / 10, 2)[1],
            nms_top(boxes, scores, valid, valid.int(), tenths / 10, 2),
            Matcher(tenths / 10, tenths / 10)(gt, [boxes[:, None].unbind(-1)]),
        )

    valid = torch.ones(400, 2, dtype=torch.bool)
    assert_same_on_tpu(decide, pairs_that_overlap_by(tenths), torch.tensor([0.9, 0.8]).repeat(400, 1), valid)


def test_equal_overlaps_still_tie(chip):
    """One box is a third of the middle one, and the other three times it."""
    zeros, sides = torch.zeros(400), SIDES.float()
    small, middle, large = (torch.stack([zeros, zeros, each * sides, zeros + 5], -1)[:, None] for each in (1, 3, 9))

    def decide(middle, others, valid):
        best = Matcher(0.7, 0.3, True)(Instances(middle, valid[:, :1]), [others[:, None].unbind(-1)])[0]
        return best, closest_object(Instances(others, valid), middle)

    assert_same_on_tpu(decide, middle, torch.cat([small, large], 1), torch.ones(400, 2, dtype=torch.bool))


@pytest.mark.parametrize(
    ("use", "found"),
    [
        (lambda x: (x / 7).floor(), "floor"),
        (lambda x: (x / 7 + 1).clamp(max=9)[:2].ceil(), "ceil"),
        (lambda x: (x.reciprocal() * 56).int(), "convert"),
        (lambda x: x / 3 == x.flip(0), "compare"),
        (lambda x: (divide(x, x.flip(0)) / 3).round(), "round"),
    ],
)
def test_the_check_finds_a_fragile_use(chip, use, found):
    values = torch.ones(4).to(chip)
    assert any(each.startswith(found) for each in fragile_uses(trace_call(lambda: use(values)).bytecode))


def test_only_torch_xla_divides_integers_as_floats(chip):
    values = torch.ones(4).to(chip)
    assert bool(fragile_uses(trace_call(lambda: values.int() // 41).bytecode)) == (chip.type == "xla")


def test_the_check_passes_the_cure_and_the_ops(chip):
    features, boxes = torch.ones(1, 2, 9, 9).to(chip), torch.ones(1, 3, 4).to(chip)

    def uses():
        pooled = [ops.roi_align(features, [boxes[0]], 7, 0.3, samples) for samples in (-1, 3)]
        kept = ops.padded_nms(boxes, boxes[..., 0], 0.5, 2)
        return pooled, kept, divide(boxes, boxes + 1).floor(), floor_divide(boxes.int(), 41)

    assert fragile_uses(trace_call(uses).bytecode) == []
