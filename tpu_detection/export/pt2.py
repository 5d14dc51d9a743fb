"""torch.export's format. The program holds only ATen ops and while loops, so it loads without this package."""

import json
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tpu_detection.core.canvas import Size
from tpu_detection.errors import InputError
from tpu_detection.export.graph import Graph, WholeDetector, example_inputs
from tpu_detection.ops.boxes import iou, pairwise_iou
from tpu_detection.ops.select import positions

SUFFIX = "pt2"
_PLAIN_ENTRY = re.compile(
    r"archive_format|archive_version|byteorder|\.data/\w+|models/model\.json|data/sample_inputs/model\.pt"
    r"|data/weights/(weight_\d+|model_weights_config\.json)|data/constants/(tensor_\d+|model_constants_config\.json)"
)
_PLAIN_TEXT = re.compile(r"[\w.+-]*")
_PLAIN_TARGET = re.compile(r"torch\.ops\.aten\.(?!from_file|save|_print)\w+\.\w+|torch\.ops\.higher_order\.while_loop")
_PLAIN_TREE = re.compile(r'(?:[][{}:,\d ]|null|"(?:type|context|children_spec|null|\[\]|builtins\.(?:tuple|dict))")*')
_EXPRESSIONS = ("as_expr", "expr_str", "guards_code", "range_constraints", "use_pickle", "as_custom_obj", "as_operator")


def write(model: Any, canvas: Size, path: Path) -> None:
    ops = torch.ops.tpu_detection
    detector = WholeDetector(model, {ops.nms_keep.default: _nms_keep, ops.nms_top.default: _nms_top})
    with torch.no_grad():
        program = torch.export.export(detector, example_inputs(canvas))
    # The example would be pickled, and the nodes' notes hold this machine's paths.
    program.example_inputs = None
    program._guards_code = []
    for module in program.graph_module.modules():
        module.meta.clear()
        for node in module.graph.nodes:
            node.meta = {key: value for key, value in node.meta.items() if key == "val"}
    torch.export.save(program, path)


def load(path: Path) -> Graph:
    if fault := next(_faults(path), None):
        raise InputError(f"{path} holds {fault[:80]}, which could run code when loaded. Export the model again.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.export.load(path).module()


def _nms_keep(boxes: Tensor, valid: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """The fixed point of "a box is kept if no kept box before it overlaps it"."""
    place = positions(boxes.shape[1], boxes)
    rivals = (
        (pairwise_iou(boxes, boxes) > threshold) & (place[:, None] < place) & (groups[:, :, None] == groups[:, None])
    )

    def refine(kept: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        return valid & ~(kept[:, :, None] & rivals).any(1), kept.clone()

    return torch.while_loop(
        lambda kept, before: (kept != before).any(), refine, (valid.clone(), torch.zeros_like(valid))
    )[0]


def _nms_top(boxes: Tensor, scores: Tensor, valid: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    """Take the best box and drop those that it suppresses, `limit` times. For one image."""
    count = boxes.shape[1]
    corners, groups, place = boxes[0].T.clone(), groups[0].clone(), positions(count, boxes)

    def take_best(done: Tensor, left: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        score, best = left.max(0, keepdim=True)
        overlaps = iou(corners.index_select(1, best).unbind(), corners.unbind()) > threshold
        dropped = (overlaps & (groups == groups.index_select(0, best))) | (place == best)
        return (
            done + 1,
            left.masked_fill(dropped, -1),
            torch.cat([chosen[1:], best.masked_fill(score < 0, count).int()]),
        )

    start = torch.zeros((), dtype=torch.int32), torch.where(valid, scores, -1)[0].clone(), positions(limit, boxes)
    return torch.while_loop(lambda done, *_: done < limit, take_best, start)[2][None]


def _faults(path: Path) -> Iterator[str]:
    """`torch.export.load` unpickles, evaluates expressions and pastes names into source. Allow none of that."""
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
