"""The `torchvision` format: a state dict, and the file that builds torchvision's own model for it."""

import ast
import inspect
import io
import json
from collections import OrderedDict
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from tpu_detection.data.identity.history import METADATA_KEY
from tpu_detection.export.manifest import ModelFile, TensorSpec
from tpu_detection.models.common import standalone
from tpu_detection.models.common.building import standalone_module
from tpu_detection.models.detector import Detector


def write(model: Detector, name: str, folder: Path) -> ModelFile:
    state: Any = OrderedDict(model.state_dict())
    if model.trained_images:  # torch keeps this attribute of a state dict, and looks only for its layers' names there.
        state._metadata = {METADATA_KEY: json.dumps(model.trained_images)}
    torch.save(state, content := io.BytesIO())  # Its own writer does not name a full disk.
    (folder / "weights.pth").write_bytes(content.getbuffer())
    (folder / "model.py").write_text(_joined_source(standalone_module(name)), encoding="utf-8")
    rows: list[tuple[str, str, tuple[int | str, ...], str]] = [
        ("boxes", "float32", ("n", 4), "x1, y1, x2, y2 in the image"),
        ("scores", "float32", ("n",), "best first"),
        ("labels", "int64", ("n",), "1 is the first of the classes"),
    ]
    if model.outputs.masks:
        rows.append(("masks", "float32", ("n", 1, "height", "width"), "probabilities"))
    if model.outputs.num_keypoints is not None:
        rows.append(("keypoints", "float32", ("n", "keypoints", 3), "x, y and 1"))
    size = f"a tile of at most {model.trained_tile} pixels a side" if model.trained_tile else "of any size"
    shape = model.inputs.channels, "height", "width"
    image = TensorSpec(name="image", dtype="float32", shape=shape, meaning=f"in 0..1, {size}")
    outputs = [TensorSpec(name=name, dtype=dtype, shape=shape, meaning=meaning) for name, dtype, shape, meaning in rows]
    return ModelFile(file="weights.pth", canvas=None, inputs=[image], outputs=outputs)


def _joined_source(family: ModuleType) -> str:
    """The shared module and then the family's, without its import of the shared one."""
    lines = inspect.getsource(family).splitlines(keepends=True)
    for node in ast.parse("".join(lines)).body:
        if isinstance(node, ast.ImportFrom) and node.module == standalone.__name__:
            del lines[node.lineno - 1 : node.end_lineno]
    return f"{inspect.getsource(standalone)}\n\n{''.join(lines)}"
