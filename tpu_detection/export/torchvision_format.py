"""The `torchvision` format: a state dict, and the file that builds torchvision's own model for it."""

import shutil
from pathlib import Path
from typing import Any

import torch

from tpu_detection.export.manifest import ModelFile, TensorSpec
from tpu_detection.models.rcnn import standalone


def write(model: Any, folder: Path) -> ModelFile:
    torch.save(dict(model.state_dict()), folder / "weights.pth")
    shutil.copyfile(standalone.__file__, folder / "model.py")
    rows: list[tuple[str, str, tuple[int | str, ...], str]] = [
        ("boxes", "float32", ("n", 4), "x1, y1, x2, y2 in the image"),
        ("scores", "float32", ("n",), "best first"),
        ("labels", "int64", ("n",), "1 is the first of the classes"),
    ]
    if model.roi_heads.has_mask():
        rows.append(("masks", "float32", ("n", 1, "height", "width"), "probabilities"))
    if model.roi_heads.has_keypoint():
        rows.append(("keypoints", "float32", ("n", "keypoints", 3), "x, y and 1"))
    image = TensorSpec(name="image", dtype="float32", shape=(3, "height", "width"), meaning="RGB in 0..1, of any size")
    outputs = [TensorSpec(name=name, dtype=dtype, shape=shape, meaning=meaning) for name, dtype, shape, meaning in rows]
    return ModelFile(file="weights.pth", canvas=None, inputs=[image], outputs=outputs)
