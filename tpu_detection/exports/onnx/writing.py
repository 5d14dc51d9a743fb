"""Write the files of an `onnx` export."""

import dataclasses
import inspect
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx import helper
from onnxscript import optimizer

from tpu_detection import __version__
from tpu_detection.core.canvas import Size
from tpu_detection.exports.graph import describe_file
from tpu_detection.exports.manifest import AnySizeFile, ExportJob, ExportManifest, ModelFile, TensorSpec
from tpu_detection.exports.onnx import any_size, detect
from tpu_detection.exports.onnx.builder import OPSET, Graph, Value, declared
from tpu_detection.exports.onnx.splicing import run_network
from tpu_detection.exports.onnx.tracing import Network, quiet, trace

logger = logging.getLogger(__name__)

_IR_VERSION = 10
"""The newest that ONNX Runtime 1.20 reads."""


def write(job: ExportJob) -> None:
    manifest, folder = job.manifest, job.folder
    manifest.files = [describe_file(job.model, canvas, "onnx") for canvas in manifest.canvases]
    manifest.any_size = whole = any_size.describe(manifest, job.predict_canvases)
    networks = trace(job.model, list(dict.fromkeys([*whole.canvases, *manifest.canvases])))
    _save(any_size.build(manifest, {canvas: networks[canvas] for canvas in whole.canvases}), whole, manifest, folder)
    (folder / whole.runner).write_text(inspect.getsource(detect), encoding="utf-8")
    for file, canvas in zip(manifest.files, manifest.canvases, strict=True):
        _save(_for_one_canvas(networks[canvas], canvas, manifest.max_detections), file, manifest, folder)


def _for_one_canvas(network: Network, canvas: Size, slots: int) -> Graph:
    graph = Graph()
    inputs = Value(graph, "pixels", "float32"), Value(graph, "sizes", "int32")
    found = run_network(graph, network, canvas, *inputs, lambda _: graph.constant(np.arange(slots)), is_static=True)
    for name, value in found.items():
        graph.name_as(value, name)
    return graph


def _save(graph: Graph, file: ModelFile | AnySizeFile, manifest: ExportManifest, folder: Path) -> None:
    def declare(specs: Sequence[TensorSpec]) -> list:
        return [declared(each.name, each.dtype, each.shape, each.meaning) for each in specs]

    logger.info("Writing %s.", file.file)
    proto = helper.make_model(
        helper.make_graph(
            graph.nodes,
            "detector",
            declare(file.inputs),
            declare(file.outputs),
            list(graph.initializers.values()),
            value_info=graph.known_shapes,
        ),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="tpu-detection",
        producer_version=__version__,
    )
    helper.set_model_props(proto, _metadata(manifest))
    model = ir.from_proto(proto)
    model.graph.sort()
    with quiet():
        if isinstance(file, ModelFile):
            optimizer.fold_constants(model, onnx_shape_inference=True)  # The canvas's shapes become constants.
        optimizer.remove_unused_nodes(model)
    (folder / file.file).write_bytes(ir.to_proto(model).SerializeToString())


def _metadata(manifest: ExportManifest) -> dict[str, str]:
    """Return what a file needs to be used without export.json. Each value is JSON."""
    values = {
        "task": manifest.task,
        "classes": manifest.classes,
        "keypoints": manifest.keypoints and manifest.keypoints.names,
        "thresholds": manifest.thresholds and dataclasses.asdict(manifest.thresholds),
        "tile": manifest.data.tile or None,
        "pixel_range": manifest.data.pixel_range,
    }
    return {key: json.dumps(value) for key, value in values.items()}
