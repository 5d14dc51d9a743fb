"""ONNX, run by ONNX Runtime. NMS is the standard's own op."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.core.canvas import Size
from tpu_detection.exports.graph import INPUTS, Graph, WholeDetector, example_inputs
from tpu_detection.models.detector import Detector

SUFFIX = "onnx"
_OPSET = 18


def write(model: Detector, canvas: Size, path: Path) -> None:
    from tpu_detection.exports.onnx_ops import TRANSLATIONS

    detector = WholeDetector(model, {F.embedding_bag: _weighted_sums})
    with torch.no_grad(), _quiet():
        program = torch.onnx.export(
            detector,
            example_inputs(model, canvas),
            input_names=INPUTS,
            output_names=detector.output_names,
            opset_version=_OPSET,
            dynamo=True,
            custom_translation_table=TRANSLATIONS,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold this machine's paths.
    program.save(path, external_data=False)


def load(path: Path) -> Graph:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> list[Tensor]:
        feed = {name: each.numpy() for name, each in zip(INPUTS, inputs, strict=True)}
        return [torch.from_numpy(each) for each in session.run(None, feed)]

    return run


def _weighted_sums(bags: Tensor, table: Tensor, *, per_sample_weights: Tensor, **_: Any) -> Tensor:
    """Replace `embedding_bag`, which would become a loop, by matmuls on chunks that fit the CPU's cache."""
    chunks = max(min(len(bags) // 512, 16), 1)
    parts = zip(bags.long().chunk(chunks), per_sample_weights[:, None].chunk(chunks), strict=True)
    return torch.cat([(weights @ F.embedding(rows, table))[:, 0] for rows, weights in parts])


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter, which prints its progress and warns of its own internals."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
