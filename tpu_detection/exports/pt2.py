"""torch.export's format. The program holds only ATen ops and while loops, so it loads without this package."""

import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tpu_detection.core.canvas import Size
from tpu_detection.errors import InputError
from tpu_detection.exports import nms_rounds
from tpu_detection.exports.graph import Graph, WholeDetector, example_inputs
from tpu_detection.models.detector import Detector

SUFFIX = "pt2"
_PLAIN_ENTRY = re.compile(
    r"archive_format|archive_version|byteorder|\.data/\w+|models/model\.json|data/sample_inputs/model\.pt"
    r"|data/weights/(weight_\d+|model_weights_config\.json)|data/constants/(tensor_\d+|model_constants_config\.json)"
)
_PLAIN_TEXT = re.compile(r"[\w.+-]*")
_PLAIN_TARGET = re.compile(r"torch\.ops\.aten\.(?!from_file|save|_print)\w+\.\w+|torch\.ops\.higher_order\.while_loop")
_PLAIN_TREE = re.compile(r'(?:[][{}:,\d ]|null|"(?:type|context|children_spec|null|\[\]|builtins\.(?:tuple|dict))")*')
_EXPRESSIONS = ("as_expr", "expr_str", "guards_code", "range_constraints", "use_pickle", "as_custom_obj", "as_operator")


def write(model: Detector, canvas: Size, path: Path) -> None:
    ops = torch.ops.tpu_detection
    loops: dict[Any, Any] = {ops.nms_keep.default: nms_rounds.keep_mask, ops.nms_top.default: nms_rounds.top_indices}
    detector = WholeDetector(model, loops)
    with torch.no_grad():
        program = torch.export.export(detector, example_inputs(model, canvas))
    # The example would be pickled, and the nodes' notes hold this machine's paths.
    program.example_inputs = None
    program._guards_code = []
    for module in program.graph_module.modules():
        module.meta.clear()
        for node in module.graph.nodes:
            node.meta = {key: value for key, value in node.meta.items() if key == "val"}
    torch.export.save(program, content := io.BytesIO())  # Its own writer aborts the process on a full disk.
    path.write_bytes(content.getbuffer())


def load(path: Path) -> Graph:
    if fault := next(_faults(path), None):
        raise InputError(f"{path} holds {fault[:80]}, which could run code when loaded. Export the model again.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.export.load(path).module()


def _faults(path: Path) -> Iterator[str]:
    """Yield whatever could make `torch.export.load` unpickle, evaluate an expression or paste a name into code."""
    with zipfile.ZipFile(path) as archive:
        if len({name.lower() for name in archive.namelist()}) < len(archive.namelist()):
            yield "two files of one name"
        for entry in archive.infolist():
            name = entry.filename.partition("/")[2]
            if not _PLAIN_ENTRY.fullmatch(name) or (name.endswith(".pt") and entry.file_size):
                yield f"the file {entry.filename}"
            elif name.endswith(".json"):
                yield from _faults_in(json.loads(archive.read(entry)), "")


def _faults_in(value: Any, key: str) -> Iterator[str]:
    if key in _EXPRESSIONS and value:
        yield f"`{key}`"
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _faults_in(name, "")
            yield from _faults_in(inner, name)
    elif isinstance(value, list):
        for inner in value:
            yield from _faults_in(inner, key)
    elif isinstance(value, str):
        allowed = {"target": _PLAIN_TARGET, "in_spec": _PLAIN_TREE, "out_spec": _PLAIN_TREE}.get(key, _PLAIN_TEXT)
        if not allowed.fullmatch(value):
            yield f"the text {value!r}"
