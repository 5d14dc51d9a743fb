"""A trained model, rebuilt from its checkpoint."""

import os
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tpu_detection.config import Config
from tpu_detection.core.records import KeypointSchema
from tpu_detection.core.storage import Location
from tpu_detection.errors import InputError
from tpu_detection.models.build import build_model, model_canvases
from tpu_detection.runs.checkpoint import MANIFEST, WEIGHTS, Manifest, read_manifest, read_tensors
from tpu_detection.runs.checkpoint_store import find_checkpoints, read_latest
from tpu_detection.runtime.hosts import ONE_HOST, Hosts

BACKGROUND = "__background__"


@dataclass(frozen=True)
class Trained:
    folder: Location
    model: Any
    config: Config
    classes: tuple[str, ...]
    keypoints: KeypointSchema | None


def load(path: str | os.PathLike[str]) -> Any:
    """The model of a run folder or one of its checkpoints, on the CPU and in evaluation mode.

    `model.class_names[label]` names a label, and `model.canvases` are those of training.
    """
    return read_trained(path).model


def read_trained(path: str | os.PathLike[str], hosts: Hosts = ONE_HOST) -> Trained:
    """Only the first host needs to see the folder."""
    folder, (manifest, weights) = hosts.on_first(lambda: read_latest(find_checkpoints(Location.of(path)), _read))
    config, keypoints = manifest.config, manifest.keypoints
    num_keypoints = len(keypoints.names) if keypoints else None
    model = build_model(config, len(manifest.classes) + 1, num_keypoints=num_keypoints, load_weights=False)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"{folder / WEIGHTS} does not fit the model in {MANIFEST}. Take both from one run, unedited."
        ) from error
    model.class_names = [BACKGROUND, *manifest.classes]
    model.canvases, model.canvas_fallback = model_canvases(config, model), True
    return Trained(folder, model.eval(), config, manifest.classes, keypoints)


def _read(folder: Location) -> tuple[Manifest, dict[str, Tensor]]:
    manifest = read_manifest(folder)
    return manifest, read_tensors(folder, manifest, WEIGHTS)
