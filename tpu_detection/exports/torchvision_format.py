"""The `torchvision` format: a state dict, and the file that builds torchvision's own model for it."""

import ast
import inspect
import io
import json
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torchvision.transforms.functional import to_tensor

from tpu_detection.config.families.family import LabelSpace
from tpu_detection.core import rle
from tpu_detection.core.records import Detection
from tpu_detection.data.identity.history import METADATA_KEY
from tpu_detection.data.pixels.bands import Pixels, to_array
from tpu_detection.exports.manifest import ExportJob, ExportManifest, ModelFile, TensorSpec
from tpu_detection.models.build import COCO_KEYPOINTS
from tpu_detection.models.common import standalone
from tpu_detection.models.common.building import architecture_of
from tpu_detection.models.families import standalone_module

STATE_DICT = "weights.pth"


def write(job: ExportJob) -> None:
    model, settings, manifest, folder, *_ = job
    keypoints = len(manifest.keypoints.names) if manifest.keypoints else COCO_KEYPOINTS
    manifest.architecture = architecture_of(settings, LabelSpace(len(manifest.classes) + 1, keypoints))
    state: Any = OrderedDict(model.state_dict())
    if model.trained_images:  # torch keeps this attribute of a state dict, and looks only for its layers' names there.
        state._metadata = {METADATA_KEY: json.dumps(model.trained_images)}
    torch.save(state, content := io.BytesIO())  # Its own writer does not name a full disk.
    (folder / STATE_DICT).write_bytes(content.getbuffer())
    (folder / "model.py").write_text(_joined_source(standalone_module(settings.name)), encoding="utf-8")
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
    manifest.files = [ModelFile(file=STATE_DICT, canvas=None, inputs=[image], outputs=outputs)]


def load(folder: Path, manifest: ExportManifest, threshold: float) -> Callable[[Pixels], list[Detection]]:
    code = standalone_module((manifest.architecture or {})["name"])
    code.set_score_threshold(model := code.load(folder), threshold)
    model.transform.tile = None  # The caller has cut the tiles, or was told not to.
    return partial(_detect, model, manifest.inputs.channels)


def _detect(model: nn.Module, channels: int, image: Pixels) -> list[Detection]:
    with torch.no_grad():
        (found,) = model([to_tensor(to_array(image, channels).copy()).float()])
    if "keypoints" in found:
        found["keypoints"][:, :, 2] = found["keypoints_scores"]
    return [
        Detection(
            int(found["labels"][i]),
            tuple(found["boxes"][i].tolist()),
            float(found["scores"][i]),
            rle.from_pixels(found["masks"][i, 0].numpy() > 0.5) if "masks" in found else None,
            found["keypoints"][i].double().numpy() if "keypoints" in found else None,
        )
        for i in range(len(found["boxes"]))
        if found["labels"][i] > 0
    ]


def _joined_source(family: ModuleType) -> str:
    """Return the source of the shared module followed by the family's, without its import of the shared one."""
    lines = inspect.getsource(family).splitlines(keepends=True)
    for node in ast.parse("".join(lines)).body:
        if isinstance(node, ast.ImportFrom) and node.module == standalone.__name__:
            del lines[node.lineno - 1 : node.end_lineno]
    return f"{inspect.getsource(standalone)}\n\n{''.join(lines)}"
