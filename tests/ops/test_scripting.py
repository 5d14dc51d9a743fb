"""The drop-in ops under TorchScript and fx, and on the less usual inputs that torchvision's take."""

import pytest
import torch
import torchvision.ops as stock
from torchvision.models.feature_extraction import get_graph_node_names

from tests.marks import needs_torchscript
from tpu_detection import ops

generator = torch.Generator().manual_seed(0)
FEATURES = torch.rand(2, 3, 16, 16, generator=generator)
BOXES = (torch.rand(30, 2, 2, generator=generator) * 16).sort(1).values.flatten(1)
SCORES, GROUPS = torch.rand(30, generator=generator), torch.arange(30) % 2
ROIS = torch.cat([GROUPS[:, None], BOXES], 1)
CALLS = {
    "roi_align": (lambda library: library.roi_align, (FEATURES, ROIS, 3)),
    "RoIAlign": (lambda library: library.RoIAlign((3, 2), 0.5, 2), (FEATURES, [BOXES[:4], BOXES[4:]])),
    "MultiScaleRoIAlign": (
        lambda library: library.MultiScaleRoIAlign(["0"], 3, 2),
        ({"0": FEATURES}, [BOXES, BOXES], [(32, 32)] * 2),
    ),
    "nms": (lambda library: library.nms, (BOXES, SCORES, 0.3)),
    "batched_nms": (lambda library: library.batched_nms, (BOXES, SCORES, GROUPS, 0.3)),
}


@needs_torchscript
@pytest.mark.parametrize("name", CALLS)
def test_a_scripted_op_gives_torchvisions_result(name):
    make, arguments = CALLS[name]
    torch.testing.assert_close(torch.jit.script(make(ops))(*arguments), make(stock)(*arguments))


@pytest.mark.parametrize("name", CALLS)
def test_an_op_under_fx_gives_torchvisions_result(name):
    make, arguments = CALLS[name]
    torch.testing.assert_close(torch.fx.symbolic_trace(make(ops))(*arguments), make(stock)(*arguments))


@needs_torchscript
def test_a_traced_op_holds_for_other_boxes():
    traced = torch.jit.trace(lambda boxes, scores: ops.nms(boxes, scores, 0.3), (BOXES[:5], SCORES[:5]))
    assert traced(BOXES, SCORES).equal(stock.nms(BOXES, SCORES, 0.3))


def test_a_pooler_is_one_node_for_feature_extraction():
    class Pools(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = ops.RoIAlign(3, 1, 2)

        def forward(self, features, boxes):
            return self.layer(features, boxes)

    assert len(get_graph_node_names(Pools())[0]) == 3


def test_less_usual_inputs():
    boxes, scores = (torch.quantize_per_tensor(each, 0.1, 3, torch.quint8) for each in (BOXES[:6], torch.arange(6.0)))
    assert ops.nms(boxes, scores, 0.2).equal(stock.nms(boxes, scores, 0.2))
    nothing = torch.tensor([])
    for others in [(nothing, nothing.long(), 0.5), (None, None, None)]:
        torch.testing.assert_close(ops.batched_nms(nothing, *others), stock.batched_nms(nothing, *others))
    for boxes, size in [(ROIS, torch.tensor([3, 2]).numpy()), ([BOXES, BOXES, BOXES[:0]], 2), ((BOXES,), [2, 3])]:
        torch.testing.assert_close(ops.roi_align(FEATURES, boxes, size), stock.roi_align(FEATURES, boxes, size))


@pytest.mark.parametrize("library", [stock, ops])
def test_errors_have_torchvisions_classes(library):
    with pytest.raises(RuntimeError):
        library.nms(BOXES, SCORES[:3], 0.5)
    with pytest.raises(AssertionError):
        library.roi_align(FEATURES, BOXES, 2)
