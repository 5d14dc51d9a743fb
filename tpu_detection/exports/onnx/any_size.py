"""The graph that takes an image of any size, and returns detections in its pixels."""

from collections.abc import Mapping

import numpy as np
from onnx import numpy_helper

from tpu_detection.core.canvas import Size
from tpu_detection.exports.manifest import AnySizeFile, ExportManifest, TensorSpec
from tpu_detection.exports.onnx import decoding
from tpu_detection.exports.onnx.builder import Graph, Value
from tpu_detection.exports.onnx.detect import DEFAULT_THRESHOLD, MODEL_FILE
from tpu_detection.exports.onnx.resizing import resized_pixels, resized_size
from tpu_detection.exports.onnx.splicing import run_network
from tpu_detection.exports.onnx.tracing import Network

RUNNER = "detect.py"


def describe(manifest: ExportManifest, canvases: list[Size]) -> AnySizeFile:
    def spec(name: str, dtype: str, shape: tuple[int | str, ...], meaning: str) -> TensorSpec:
        return TensorSpec(name=name, dtype=dtype, shape=shape, meaning=meaning)

    tile, color = manifest.data.tile, manifest.preprocessing.color
    size = f"a tile of at most {tile} pixels a side, as in training" if tile else "of any size"
    threshold = f"optional: keep the scores above it, by default {DEFAULT_THRESHOLD}; one value, or one for each class"
    inputs = [
        spec("image", "uint8", ("height", "width", manifest.inputs.channels), f"{color}, upright, {size}"),
        spec("score_threshold", "float32", ("thresholds",), threshold),
    ]
    outputs = [
        spec("boxes", "float32", ("n", 4), "x1, y1, x2, y2 in the image"),
        spec("scores", "float32", ("n",), "best first"),
        spec("labels", "int64", ("n",), "1 is the first of the classes"),
    ]
    if manifest.task == "mask":
        meaning = "optional: return only the masks of detections start to stop - 1, to save memory; by default all"
        inputs.append(spec("mask_range", "int64", (2,), meaning))
        outputs.append(spec("masks", "bool", ("masks_in_range", "height", "width"), "true inside the object"))
    if manifest.keypoints and manifest.task == "keypoint":
        shape = "n", len(manifest.keypoints.names), 3
        outputs.append(spec("keypoints", "float32", shape, "x and y in the image, and a score that is a logit"))
    return AnySizeFile(file=MODEL_FILE, runner=RUNNER, canvases=canvases, inputs=inputs, outputs=outputs)


def build(manifest: ExportManifest, networks: Mapping[Size, Network]) -> Graph:
    """Return the graph. networks: one for each canvas, in the order in which an image tries the canvases."""
    graph, inputs = Graph(), manifest.inputs
    image = Value(graph, "image", "uint8")
    threshold = _optional_input(graph, "score_threshold", np.array([DEFAULT_THRESHOLD], np.float32))
    thresholds = graph.Expand(graph.Max(threshold, 0), [len(manifest.classes)])  # An empty slot scores 0.

    original = graph.Shape(image, end=2)
    size, canvases = resized_size(graph, original, inputs), graph.constant(list(networks))
    choice = graph.ArgMax(graph.ReduceMin((size <= canvases).to("int32"), [1], keepdims=0), keepdims=0)
    padding = graph.Concat([0, 0, 0, 0], canvases[choice] - size, axis=0)
    pixels = graph.Pad(resized_pixels(graph, image, size, inputs.resampling), padding).unsqueeze(0)

    found = _kept_detections(graph, networks, choice, pixels, size, thresholds)
    zoom = (original.to("float32") / size.to("float32"))[[1, 0]]
    boxes = found["boxes"] * zoom[[0, 1, 0, 1]]
    outputs = {"boxes": boxes, "scores": found["scores"], "labels": found["labels"].to("int64")}
    if "masks" in found:
        wanted = _optional_input(graph, "mask_range", np.array([0, manifest.max_detections], np.int64))
        paste = decoding.window_masks if "mask_windows" in found else decoding.box_masks
        windows = found["mask_windows"] * zoom[[0, 1, 0, 1]] if "mask_windows" in found else boxes
        masks, windows = (graph.Slice(each, wanted[[0]], wanted[[1]]) for each in (found["masks"], windows))
        outputs["masks"] = paste(graph, masks, windows, original)
    if "keypoints" in found:
        outputs["keypoints"] = decoding.keypoints(graph, found["keypoints"], found["boxes"], zoom)
    for name, value in outputs.items():
        graph.name_as(value, name)
    return graph


def _optional_input(graph: Graph, name: str, default: np.ndarray) -> Value:
    """In ONNX, an initializer with an input's name is that input's default."""
    graph.initializers[name] = numpy_helper.from_array(default, name)
    return Value(graph, name, default.dtype.name)


def _kept_detections(
    graph: Graph, networks: Mapping[Size, Network], choice: Value, pixels: Value, size: Value, thresholds: Value
) -> dict[str, Value]:
    """Run the network that `choice` names, and return its outputs for the detections above their class's threshold."""
    canvases = list(networks)

    def kept_slots(found: dict[str, Value]) -> Value:
        return graph.NonZero(found["scores"][0] > thresholds[found["labels"][0] - 1])[0]

    def at_least_one_slot(found: dict[str, Value]) -> Value:
        """Return the kept slots, or else slot 0, since runtimes fail on a head's empty batch."""
        kept = kept_slots(found)
        return graph.Slice(graph.Pad(kept, [0, 1]), [0], graph.Max(graph.Shape(kept), 1))

    def run(canvas: Size) -> list[Value]:
        sizes = size.to("int32").unsqueeze(0)
        found = run_network(graph, networks[canvas], canvas, pixels, sizes, at_least_one_slot, is_static=False)
        kept = kept_slots(found)
        rows = graph.Range(0, graph.Size(kept), 1)
        return [each[0][kept if name in ("boxes", "scores", "labels") else rows] for name, each in found.items()]

    def run_from(number: int) -> list[Value]:
        if all(networks[each] is networks[canvases[number]] for each in canvases[number:]):
            return run(canvases[number])
        return graph.branch(graph.Equal(choice, number), lambda: run(canvases[number]), lambda: run_from(number + 1))

    return dict(zip((each.name for each in networks[canvases[0]].graph.output), run_from(0), strict=True))
