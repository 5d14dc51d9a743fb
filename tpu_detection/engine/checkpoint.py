"""Checkpoints: a folder of safetensors and JSON, so that loading one runs no code."""

import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic
import safetensors.torch
from torch import Tensor

from tpu_detection.canvas import Size
from tpu_detection.config import Config
from tpu_detection.engine.build import build_model, model_canvases
from tpu_detection.engine.held_out import SPLIT_FILE, SavedSplit
from tpu_detection.engine.weights import read_safetensors
from tpu_detection.errors import InputError
from tpu_detection.records import KeypointSchema

VERSION = 1
BACKGROUND = "__background__"
_MANIFEST, _WEIGHTS = "checkpoint.json", "model.safetensors"


class Manifest(pydantic.BaseModel):
    """What checkpoint.json holds. Unknown keys are ignored, so adding one needs no new version."""

    version: int = VERSION
    step: int
    classes: tuple[str, ...] = pydantic.Field(min_length=1)
    keypoints: KeypointSchema | None
    config: Config


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    model: Any
    config: Config
    classes: tuple[str, ...]
    keypoints: KeypointSchema | None
    canvases: list[Size]


def load(path: str | os.PathLike[str]) -> Any:
    """The model of a run folder or one of its checkpoints, on the CPU and in evaluation mode.

    `model.class_names[label]` names a label.
    """
    return read_checkpoint(path).model


def read_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    folder = _find(Path(path).expanduser())
    manifest = _read_manifest(folder / _MANIFEST)
    config, keypoints = manifest.config, manifest.keypoints
    num_keypoints = len(keypoints.names) if keypoints else None
    model = build_model(config, len(manifest.classes) + 1, num_keypoints=num_keypoints, load_weights=False)
    try:
        model.load_state_dict(read_safetensors(folder / _WEIGHTS))
    except RuntimeError as error:
        raise InputError(
            f"{folder / _WEIGHTS} does not fit the model in {_MANIFEST}. Take both from one run, unedited."
        ) from error
    model.class_names = [BACKGROUND, *manifest.classes]
    return Checkpoint(folder, model.eval(), config, manifest.classes, keypoints, model_canvases(config, model))


def write_checkpoint(run: Path, manifest: Manifest, state: dict[str, Tensor], split: SavedSplit) -> None:
    """Earlier checkpoints are removed only once this one is whole."""
    earlier = list_checkpoints(run)
    folder = run / "checkpoints" / f"step-{manifest.step:08d}"
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        partial.mkdir(parents=True, exist_ok=True)
        _write(partial / _WEIGHTS, safetensors.torch.save(state))
        _write(partial / SPLIT_FILE, split.to_json().encode())
        _write(partial / _MANIFEST, json.dumps(manifest.model_dump(mode="json"), indent=2).encode())
        partial.rename(folder)
    except OSError as error:
        raise InputError(f"Cannot save {folder}: {error.strerror}. Free some space, or use another --out.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    for each in earlier:
        shutil.rmtree(each)


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in run.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name))


def _write(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _find(path: Path) -> Path:
    if path.name in (_MANIFEST, _WEIGHTS) or (path.name == "checkpoints" and list_checkpoints(path.parent)):
        path = path.parent
    if (path / _MANIFEST).is_file():
        return path
    if saved := list_checkpoints(path):
        return saved[-1]
    cause = "holds no checkpoint" if path.is_dir() else "is not a folder" if path.exists() else "does not exist"
    raise InputError(f"{path} {cause}. Give the --out folder of a run that has reached its first evaluation.")


def _read_manifest(path: Path) -> Manifest:
    try:
        content = json.loads(path.read_bytes())
        version = content["version"]
        if version == VERSION:
            return Manifest.model_validate(content)
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is missing or damaged. Copy the checkpoint again. ({error})") from error
    raise InputError(f"{path} has format version {version!r}, and this release reads {VERSION}. Upgrade tpu-detection.")
