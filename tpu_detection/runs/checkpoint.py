"""Read and write one checkpoint: a folder of safetensors and JSON, so that loading it runs no code.

The manifest is written last and holds the other files' digests. So a checkpoint counts only once it is whole, also
in a store that cannot rename.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import pydantic
import safetensors.torch
from torch import Tensor

from tpu_detection.config import Config
from tpu_detection.core.records import KeypointSchema
from tpu_detection.core.scale import Scale
from tpu_detection.core.thresholds import Thresholds
from tpu_detection.data.identity.history import METADATA_KEY, History
from tpu_detection.data.splitting.saved_split import SPLIT_FILE
from tpu_detection.errors import InputError
from tpu_detection.storage.location import Location
from tpu_detection.storage.versioned_json import read_versioned

MANIFEST, WEIGHTS, TRAINING, PROGRESS = "checkpoint.json", "model.safetensors", "training.safetensors", "progress.json"


class Damaged(InputError):
    """A checkpoint's files are corrupt, as opposed to unreachable or too new."""


class Manifest(pydantic.BaseModel):
    """What checkpoint.json holds. Unknown keys are ignored, so adding one needs no new version."""

    version: int = 1
    step: int
    classes: tuple[str, ...] = pydantic.Field(min_length=1)
    keypoints: KeypointSchema | None
    config: Config
    data_digest: str = ""
    content_digest: str = ""
    scale: Scale | None = None
    thresholds: Thresholds | None = None
    """Those with the best F1 for these weights. They are added once the run has evaluated the checkpoint."""
    sha256: dict[str, str] = {}


class Parent(pydantic.BaseModel):
    """The checkpoint that gave a run its initial weights. Its path stays out of checkpoints, which are shared."""

    name: str
    sha256: str
    """The digest of its weights."""


class Progress(pydantic.BaseModel):
    """What progress.json holds. The learning rate, the data's position and the random state follow from the step."""

    step: int = 0
    nonfinite_steps: int = 0
    consecutive_bad_steps: int = pydantic.Field(default=0, alias="wild_streak")
    history: list[dict[str, Any]] = []
    callbacks: dict[str, Any] = {}
    """The `state_dict` of each callback."""
    stop_requested: bool = False
    """Whether a callback has ended the training."""
    parent: Parent | None = None


@dataclass(frozen=True)
class Snapshot:
    """A snapshot holds everything that a run needs to resume."""

    manifest: Manifest
    weights: dict[str, Tensor]
    training: dict[str, Tensor]
    progress: Progress


def snapshot_files(snapshot: Snapshot, history: History) -> dict[str, bytes]:
    return {
        WEIGHTS: safetensors.torch.save(snapshot.weights, {METADATA_KEY: json.dumps(history.to_dict())}),
        TRAINING: safetensors.torch.save(snapshot.training),
        PROGRESS: snapshot.progress.model_dump_json(by_alias=True).encode(),
    }


def write_checkpoint(folder: Location, manifest: Manifest, files: Mapping[str, bytes]) -> None:
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    manifest = manifest.model_copy(update={"sha256": digests, "config": manifest.config.shareable()})
    remove_checkpoint(folder)
    try:
        for name, content in files.items():
            (folder / name).write(content)
        (folder / MANIFEST).write(json.dumps(manifest.model_dump(mode="json"), indent=2).encode())
    except InputError:
        with suppress(InputError):
            remove_checkpoint(folder)
        raise


def add_thresholds(folder: Location, thresholds: Thresholds) -> None:
    """Put the thresholds into the manifest of a checkpoint, if there is one, and change nothing else."""
    with suppress(FileNotFoundError, json.JSONDecodeError):
        content = json.loads((folder / MANIFEST).read())
        (folder / MANIFEST).write(json.dumps(content | {"thresholds": asdict(thresholds)}, indent=2).encode())


def remove_checkpoint(folder: Location) -> None:
    """Remove a checkpoint's own files, and keep any that the user has put in its folder."""
    if not folder.is_remote and folder.path.is_symlink():  # The files are in a place of the user's.
        folder.remove()
        return
    (folder / MANIFEST).remove()  # First, so that a half-removed checkpoint does not count.
    folder.remove_files("|".join(map(re.escape, (MANIFEST, WEIGHTS, TRAINING, PROGRESS, SPLIT_FILE))))


def read_manifest(folder: Location) -> Manifest:
    return read_versioned(folder / MANIFEST, Manifest, Damaged)


def read_file(folder: Location, manifest: Manifest, name: str) -> bytes:
    try:
        content = (folder / name).read()
    except FileNotFoundError as error:
        raise Damaged(f"{folder / name} is missing.") from error
    if hashlib.sha256(content).hexdigest() != manifest.sha256.get(name):
        raise Damaged(f"{folder / name} is damaged: its content is not what was saved.")
    return content


def read_tensors(folder: Location, manifest: Manifest, name: str) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(read_file(folder, manifest, name))
    except safetensors.SafetensorError as error:
        raise Damaged(f"{folder / name} is damaged ({error}).") from error


def read_snapshot(folder: Location) -> Snapshot:
    manifest = read_manifest(folder)
    weights, training = (read_tensors(folder, manifest, name) for name in (WEIGHTS, TRAINING))
    return Snapshot(manifest, weights, training, Progress.model_validate_json(read_file(folder, manifest, PROGRESS)))
