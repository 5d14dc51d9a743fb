"""Resize in ONNX as torch does on the host. ONNX's own Resize rounds differently, and needs the image in floats."""

from typing import NamedTuple

import torch

from tpu_detection.core.resizing import resize_image
from tpu_detection.core.specs import InputSpec, Resampling
from tpu_detection.exports.onnx.builder import Graph, Value

_RADII = {"bilinear": 1, "bicubic": 2}


class Taps(NamedTuple):
    """The cells that each new pixel reads along one axis, and their weights. Both are [taps, pixels]."""

    cells: Value
    weights: Value


def resized_size(graph: Graph, original: Value, inputs: InputSpec) -> Value:
    """Do what `InputSpec.resized` does. Doubles make it round as Python does."""
    if inputs.fixed_size:
        return graph.constant(inputs.fixed_size)
    sides, least, most = original.to("float64"), inputs.min_sizes[-1], inputs.max_size
    short, long = graph.Min(sides[0], sides[1]), graph.Max(sides[0], sides[1])
    if inputs.resampling.rounding == "torchvision":
        return graph.Max((sides * graph.Min(least / short, most / long)).to("int64"), 1)
    exact = graph.Where(long / short * least > most, most * short / long, least * (short / short))
    is_unchanged = graph.Equal(graph.Round(exact).to("int64"), short.to("int64"))
    new_short = graph.Max(graph.Round(exact), 1).to("int64")
    new_long = graph.Min(graph.Where(is_unchanged, long, exact * long / short), most).to("int64")
    is_short = graph.Concat((original[0] <= original[1]).unsqueeze(0), (original[1] < original[0]).unsqueeze(0), axis=0)
    return graph.Where(is_short, new_short, new_long)


def resized_pixels(graph: Graph, image: Value, size: Value, resampling: Resampling) -> Value:
    """Do what `resize_to_floats` does, from bytes [height, width, C] to floats [C, *size] in 0..1."""
    original, antialiases = graph.Shape(image), resampling.antialias and resampling.filter != "nearest"
    in_integers = antialiases and _resizes_bytes_in_integers(resampling)
    for axis in (1, 0):
        taps = (_antialiased_taps if antialiases else _plain_taps)(graph, original[axis], size[axis], resampling.filter)
        if in_integers:
            taps = taps._replace(weights=_in_16_bits(graph, taps.weights))
        image = _weighted_rows(graph, graph.Transpose(image, perm=[1, 0, 2]), taps)
        if in_integers or (antialiases and axis == 0):
            image = graph.Clip(graph.Floor(image + 0.5), 0, 255)
    return graph.Transpose(image, perm=[2, 0, 1]) / 255


def stretching(graph: Graph, pixels: Value, start: Value | int, length: Value, cells: Value, filter: str) -> Value:
    """Return the matrix [pixels, cells] that interpolates at some pixels. The cells span `length` from `start`."""
    taps = _taps_at(graph, (pixels + 0.5 - start) * (cells.to("float32") / length) - 0.5, cells, filter)
    reads = graph.Equal(taps.cells.unsqueeze(2), graph.Range(0, cells, 1)).to("float32")
    return graph.ReduceSum(reads * taps.weights.unsqueeze(2), [0], keepdims=0)


def _plain_taps(graph: Graph, old: Value, new: Value, filter: str) -> Taps:
    centres = (graph.Range(0, new, 1).to("float32") + 0.5) * (old.to("float32") / new.to("float32"))
    if filter == "nearest":
        return Taps(graph.Min(centres.to("int64"), old - 1).unsqueeze(0), (centres * 0 + 1).unsqueeze(0))
    return _taps_at(graph, centres - 0.5, old, filter)


def _taps_at(graph: Graph, places: Value, count: Value, filter: str) -> Taps:
    """Return the taps of `F.interpolate` at places, in cells. Beyond an edge, the last cell repeats."""
    cells = graph.Floor(places) + [[offset + 1] for offset in range(-_RADII[filter], _RADII[filter])]
    return Taps(graph.Clip(cells.to("int64"), 0, count - 1), _kernel(graph, cells - places, filter, -0.75))


def _antialiased_taps(graph: Graph, old: Value, new: Value, filter: str) -> Taps:
    scale = old.to("float64") / new.to("float64")
    centres, widening = (graph.Range(0, new, 1).to("float64") + 0.5) * scale, graph.Max(scale, 1)
    reach = widening * _RADII[filter]
    first = graph.Max((centres - reach + 0.5).to("int64"), 0)
    cells = first + graph.Range(0, (reach * 2).to("int64") + 1, 1).unsqueeze(1)
    weights = _kernel(graph, (cells.to("float64") - centres + 0.5) / widening, filter, -0.5) * (cells < old).to(
        "float64"
    )
    return Taps(graph.Min(cells, old - 1), weights / graph.ReduceSum(weights, [0]))


def _kernel(graph: Graph, offsets: Value, filter: str, slope: float) -> Value:
    """Return the filter's weights. slope: that of the cubic kernel at a distance of 1."""
    x = graph.Min(graph.Abs(offsets), _RADII[filter])
    if filter == "bilinear":
        return 1 - x
    return graph.Where(x < 1, ((slope + 2) * x - (slope + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * slope)


def _in_16_bits(graph: Graph, weights: Value) -> Value:
    """Round the weights as torch does for bytes: to the finest power of two at which the largest fits an int16."""
    units = graph.constant([2.0**bits for bits in range(1, 23)])
    fits = graph.ReduceMax(weights, keepdims=0) * units + 0.5 < 2**15
    unit = graph.ReduceMax(units * fits.to("float64"), keepdims=0)
    return (weights * unit + (0.5 - (weights < 0).to("float64"))).to("int64").to("float64") / unit


def _weighted_rows(graph: Graph, values: Value, taps: Taps) -> Value:
    """Resample the first of three axes. It adds a tap at a time, so a large photograph is never held in floats."""
    weights = taps.weights.to("float32").unsqueeze(2, 3)

    def term(tap: Value | int) -> Value:
        return values[taps.cells[tap]].to("float32") * weights[tap]

    return graph.loop(graph.Shape(weights)[0] - 1, lambda tap, total: [total + term(tap + 1)], term(0))[0]


def _resizes_bytes_in_integers(resampling: Resampling) -> bool:
    """True if torchvision rounds after each axis here. That depends on its version and on the CPU."""
    noise = torch.randint(256, (1, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    in_bytes, in_floats = (resize_image(each, (23, 23), resampling) for each in (noise, noise.float()))
    return not torch.equal(in_bytes.float(), in_floats.clamp(0, 255).round())
