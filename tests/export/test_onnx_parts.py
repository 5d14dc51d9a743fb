"""The hand-built parts of an ONNX export match what the host computes. Nothing here traces a model."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision.models.detection.roi_heads import heatmaps_to_keypoints, paste_masks_in_image
from torchvision.ops import roi_align

from tpu_detection import InputSpec, Resampling
from tpu_detection.core.resizing import resize_to_floats
from tpu_detection.exports.manifest import ExportManifest
from tpu_detection.inference.export import _in_order
from tpu_detection.ops.window_masks import probabilities_in_image

pytest.importorskip("onnxscript")
onnxruntime = pytest.importorskip("onnxruntime")

from onnx import helper  # noqa: E402

from tpu_detection.exports.onnx import any_size, decoding, pooling, resizing, winograd, writing  # noqa: E402
from tpu_detection.exports.onnx.builder import OPSET, Graph, Value, declared  # noqa: E402
from tpu_detection.exports.onnx.detect import Detector  # noqa: E402
from tpu_detection.exports.onnx.tracing import Network  # noqa: E402

SIZES = [(1, 1), (1, 700), (333, 2), (48, 64), (64, 96), (97, 97), (375, 500), (641, 427)]


def compiled(build, *dtypes):
    """Return `build(graph, *inputs)` as a function that runs in ONNX Runtime."""
    graph, names = Graph(), [f"input{number}" for number in range(len(dtypes))]
    result = build(graph, *(Value(graph, *each) for each in zip(names, dtypes, strict=True)))
    inputs, outputs = list(map(declared, names, dtypes)), [declared(result.name, result.dtype)]
    proto = helper.make_graph(graph.nodes, "test", inputs, outputs, list(graph.initializers.values()))
    model = helper.make_model(proto, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda *values: session.run(None, dict(zip(names, map(np.asarray, values, dtypes), strict=True)))[0]


@pytest.mark.parametrize("rounding", ["torchvision", "transformers"])
@pytest.mark.parametrize("limits", [(800, 1333), (64, 96), (640, 640)])
def test_sizes_round_as_on_the_host(rounding, limits):
    inputs = InputSpec(*limits, resampling=Resampling(rounding=rounding))
    resized = compiled(lambda graph, size: resizing.resized_size(graph, size, inputs), "int64")
    sizes = [*SIZES, limits, *np.random.default_rng(0).integers(1, 2000, (1000, 2)).tolist()]
    assert [tuple(resized(size)) for size in sizes] == [inputs.resized(size) for size in sizes]


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("filter", ["nearest", "bilinear", "bicubic"])
def test_pixels_are_resized_as_on_the_host(filter, antialias):
    own = Resampling(filter, antialias)
    resized = compiled(lambda graph, image, size: resizing.resized_pixels(graph, image, size, own), "uint8", "int64")
    for size in SIZES:
        image = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
        errors = abs(
            resized(image, (64, 85)) - resize_to_floats(torch.tensor(image).permute(2, 0, 1), (64, 85), own).numpy()
        )
        # A sum that lies on a half may round either way.
        assert errors.max() < 1.01 / 255 and (errors > 2e-4).mean() <= (0.01 if antialias else 0), size


BOXES = torch.tensor([[3.2, 4.7, 40.1, 30.5], [0, 0, 61, 47], [60.9, 46.9, 61, 47], [5, 5, 5.01, 44]])


@pytest.mark.parametrize("count", [0, 4])
def test_masks_and_keypoints_land_where_the_host_puts_them(count):
    torch.manual_seed(0)
    values, size, types = torch.randn(4, 3, 14, 14), (47, 61), ("float32", "float32", "int64")
    masks = compiled(decoding.box_masks, *types)(values[:count, 0].sigmoid(), BOXES[:count], size)
    assert np.array_equal(masks, paste_masks_in_image(values[:, :1].sigmoid(), BOXES, size)[:count, 0] > 0.5)
    masks = compiled(decoding.window_masks, *types)(values[:count, 0], BOXES[:count] * 1.3, size)
    assert np.array_equal(masks, probabilities_in_image(values[:, 0], BOXES * 1.3, size)[:count] > 0.5)
    found = compiled(decoding.keypoints, *["float32"] * 3)(values[:count], BOXES[:count], (2, 3))
    places, scores = heatmaps_to_keypoints(values, BOXES)
    expected = torch.cat([places[..., :2] * torch.tensor([2, 3]), scores[..., None]], 2)[:count]
    torch.testing.assert_close(torch.tensor(found), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("is_static", [False, True])
def test_each_box_is_pooled_from_its_own_map(is_static):
    def build(graph, *values):
        settings = {"output_height": 7, "output_width": 5, "sampling_ratio": 2, "scales": [0.5, 0.25]}
        node = helper.make_node(pooling.PLACEHOLDER, [each.name for each in values], ["result"], **settings)
        pooling.fill_in(graph, node, is_static=is_static)
        return Value(graph, "result", "float32")

    torch.manual_seed(0)
    maps, levels = [torch.randn(1, 3, 24, 31), torch.randn(1, 3, 12, 16)], [1, 0, 0, 1]
    found = compiled(build, "float32", "int32", "float32", "float32")(BOXES, levels, *maps)
    each = [roi_align(maps[own], [box[None]], (7, 5), 0.5 / 2**own, 2) for box, own in zip(BOXES, levels, strict=True)]
    torch.testing.assert_close(torch.tensor(found), torch.cat(each), rtol=0, atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 5, 16, 20), (3, 5, 14, 14), (2, 5, 1, 7)])
@pytest.mark.parametrize("inputs", [2, 3])
def test_winograd_convolves(shape, inputs):
    def build(graph, *values):
        winograd.convolve(graph, helper.make_node("Conv", [each.name for each in values], ["result"]), (7, 5, 3, 3))
        return Value(graph, "result", "float32")

    torch.manual_seed(0)
    values = [torch.randn(shape), torch.randn(7, 5, 3, 3), torch.randn(7)][:inputs]
    found = compiled(build, *["float32"] * inputs)(*values)
    torch.testing.assert_close(torch.tensor(found), F.conv2d(*values, padding=1), rtol=0, atol=3e-4)


def test_winograd_replaces_only_plain_wide_convolutions():
    def pays(maps=(1, 256, 64, 80), weight=(256, 256, 3, 3), **changes):
        settings = {"group": 1, "strides": [1, 1], "dilations": [1, 1], "pads": [1] * 4} | changes
        return winograd.pays(helper.make_node("Conv", [], [], **settings), maps, weight)

    others = [{"strides": [2, 2]}, {"dilations": [2, 2]}, {"group": 2}, {"pads": [0] * 4}, {"weight": (256, 256, 1, 1)}]
    assert pays() and not any(pays(**each) for each in [*others, {"maps": (1, 256, 8, 10)}, {"maps": ()}])


def reporting_network(canvas):
    """Return a network for one canvas alone. Its box is that canvas, with a score from a shared weight."""
    graph = Graph()
    checked = graph.Reshape(Value(graph, "blocks", "float32"), [3, *canvas])
    boxes = graph.Concat([0, 0], graph.Shape(checked)[[2, 1]], axis=0).to("float32").unsqueeze(0, 1)
    outputs = {"boxes": boxes, "scores": graph.constant([[0.9]], "float32"), "labels": graph.constant([[1]], "int32")}
    for name, value in outputs.items():
        graph.name_as(value, name)
    blocks = declared("blocks", "float32", (1, 3, canvas[0] // 32, 32, canvas[1] // 32, 32))
    inputs = [blocks, declared("sizes", "int32", (1, 2)), declared("slots", "int64", (1,))]
    results = [declared(name, value.dtype) for name, value in outputs.items()]
    return Network(helper.make_graph(graph.nodes, "test", inputs, results, list(graph.initializers.values())), 32)


@pytest.mark.parametrize("canvases", [[(128, 160), (96, 192), (160, 128)], [(192, 192), (128, 128)], [(32, 32)]])
def test_an_image_gets_the_canvas_that_predict_gives_it_also_with_a_network_for_each(canvases, tmp_path):
    inputs = InputSpec(128, 192)
    preprocessing = {"min_size": 128, "max_size": 192, "mean": inputs.mean, "std": inputs.std, "normalized_by": "model"}
    settings = {
        "format": "onnx",
        "task": "box",
        "classes": ["cat"],
        "keypoints": None,
        "canvases": canvases,
        "data": {},
    }
    manifest = ExportManifest(**settings, preprocessing=preprocessing, score_threshold=0, max_detections=1)
    file = any_size.describe(manifest, _in_order(inputs, canvases))
    graph = any_size.build(manifest, {canvas: reporting_network(canvas) for canvas in file.canvases})
    writing._save(graph, file, manifest, tmp_path)
    detector = Detector(tmp_path / file.file)
    for original in [*SIZES, (500, 375), (100, 140)]:
        size, canvas = inputs.layout(original, canvases)
        (box,) = detector.detect(np.zeros((*original, 3), np.uint8))["boxes"]
        assert box[[3, 2]] * size / original == pytest.approx(canvas)
