"""Turn masks and heatmaps into an image's own pixels, in ONNX. Each gives what `predict` computes on the host."""

from tpu_detection.exports.onnx.builder import Graph, Value
from tpu_detection.exports.onnx.resizing import stretching


def box_masks(graph: Graph, probabilities: Value, boxes: Value, size: Value) -> Value:
    """Paste probabilities [n, h, w] as torchvision does: with a border, over a box of whole pixels."""
    cells = graph.Shape(probabilities)[2].to("float32")
    low, high = graph.Gather(boxes, [0, 1], axis=1), graph.Gather(boxes, [2, 3], axis=1)
    centre, half = (high + low) * 0.5, (high - low) * 0.5 * ((cells + 2) / cells)
    start = (centre - half).to("int64")
    stop = graph.Max((centre + half).to("int64"), start) + 1
    windows = graph.Concat(start, stop, axis=1).to("float32")
    return window_masks(graph, graph.Pad(probabilities, [0, 1, 1, 0, 1, 1]), windows, size, 0.5)


def window_masks(graph: Graph, values: Value, windows: Value, size: Value, level: float = 0) -> Value:
    """Return [n, *size] bool: where values [n, h, w], stretched over windows [n, 4], are above `level`."""
    shape = graph.Shape(values)

    def paste(index: Value) -> list[Value]:
        start, stop = windows[index][[1, 0]], windows[index][[3, 2]]
        first = graph.Min(graph.Max(graph.Ceil(start - 0.5).to("int64"), 0), size)
        end = graph.Max(graph.Min(graph.Ceil(stop - 0.5).to("int64"), size), first)

        def matrix(axis: int) -> Value:
            pixels = graph.Range(first[axis], end[axis], 1).to("float32")
            return stretching(graph, pixels, start[axis], (stop - start)[axis], shape[axis + 1], "bilinear")

        inside = graph.MatMul(graph.MatMul(matrix(0), values[index]), graph.Transpose(matrix(1))) > level
        return [graph.Pad(inside, graph.Concat(first, size - end, axis=0))]

    (masks,) = graph.loop(shape[0], paste)
    return graph.Reshape(masks, graph.Concat(shape[[0]], size, axis=0), allowzero=1)


def keypoints(graph: Graph, heatmaps: Value, boxes: Value, zoom: Value) -> Value:
    """Return [n, K, 3] of x, y and score, for heatmaps [n, K, h, w] in boxes [n, 4]. zoom: the factors on x and y."""
    shape = graph.Shape(heatmaps)

    def locate(index: Value) -> list[Value]:
        corner = boxes[index][[0, 1]]
        sides = graph.Max(boxes[index][[2, 3]] - corner, 1)
        counts = graph.Ceil(sides)
        across, down = (
            stretching(graph, graph.Range(0, counts[axis], 1), 0, counts[axis], shape[3 - axis], "bicubic")
            for axis in (0, 1)
        )
        logits = graph.Flatten(graph.MatMul(graph.MatMul(down, heatmaps[index]), graph.Transpose(across)))
        best, width = graph.ArgMax(logits, axis=1), counts[0].to("int64")
        cells = graph.Concat(graph.Mod(best, width), best / width, axis=1).to("float32")
        places = ((cells + 0.5) * (sides / counts) + corner) * zoom
        return [graph.Concat(places, graph.GatherElements(logits, best, axis=1), axis=1)]

    (found,) = graph.loop(shape[0], locate)
    return graph.Reshape(found, graph.Concat(shape[[0, 1]], [3], axis=0), allowzero=1)
