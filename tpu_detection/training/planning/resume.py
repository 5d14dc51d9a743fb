"""Decide whether a command may go on with an earlier run, and find the state to go on from."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from tpu_detection.config import Config
from tpu_detection.data.training_data import TrainingData
from tpu_detection.errors import InputError
from tpu_detection.runs.checkpoint import (
    Damaged,
    Manifest,
    Snapshot,
    read_file,
    read_manifest,
    read_snapshot,
    write_checkpoint,
)
from tpu_detection.runs.checkpoint_store import checkpoint_at, find_checkpoints, read_latest, saved_steps
from tpu_detection.runs.run_folder import RunRecord
from tpu_detection.storage.location import Location

logger = logging.getLogger(__name__)

_FREE = (
    "tpu",
    "checkpoint.",
    "data.object_slots",
    "data.workers",
    "data.skip_bad_images",
    "data.encoding",
    "train.micro_batches",
)
"""Keys that may change in any rerun. They suit a run to its hardware, or the data's digest shows their effect."""
_FIXED = ("model.", "data.", "train.batch_size", "optimizer.name")
"""Keys that the saved tensors or the data's position depend on. With --resume-from the others may change."""


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


def own_snapshot(run: Location) -> Snapshot | None:
    folders = [checkpoint_at(run, step) for step in saved_steps(run)]
    return read_latest(folders, read_snapshot)[1] if folders else None


def earlier_run(out: Location | None, source: Location | None) -> tuple[Location, Manifest] | None:
    """The checkpoint that a run would go on from. Once `out` has checkpoints, `source` need not exist."""
    own = [checkpoint_at(out, step) for step in saved_steps(out)] if out else []
    return read_latest(own or find_checkpoints(source), read_manifest) if source else None


def foreign_snapshot(place: Location) -> tuple[Location, Snapshot]:
    return read_latest(find_checkpoints(place), read_snapshot)


def check_same_run(folder: Location, earlier: RunRecord, now: Config, data: TrainingData) -> None:
    way_out = "start anew with another --out, or replace the run with --overwrite."
    if not data.matches(earlier.data_digest, earlier.content_digest):
        keys = [change for change in _changes(earlier.config, now) if change.startswith("data.")]
        raise InputError(
            f"{folder} holds a run on other images, labels or splits.{_listed(keys)} Restore them, {way_out}"
        )
    if changes := _changes(earlier.config, now):
        other = f" To go on with the changes, give another --out and --resume-from {folder}."
        advice = _batch_advice(changes) if _refused(earlier.config, now) else other
        raise InputError(
            f"{folder} holds a run with other settings:{_listed(changes)}\nRestore them to resume it, {way_out}{advice}"
        )


def check_continuation(source: Location, snapshot: Snapshot, now: Config, data: TrainingData) -> None:
    earlier = snapshot.manifest.config
    if not data.matches(snapshot.manifest.data_digest, snapshot.manifest.content_digest):
        raise InputError(
            f"{source} was trained on other images, labels or splits. Give the same data, or use --weights."
        )
    if refused := _refused(earlier, now):
        raise InputError(
            f"A run cannot go on from {source} with these changes:{_listed(refused)}\n"
            f"Restore them, or leave out --resume-from.{_batch_advice(refused)}"
        )
    if changes := _changes(earlier, now):
        logger.warning("Going on from %s with other settings:%s", source, _listed(changes))


def copy_checkpoint(source: Location, target: Location) -> None:
    try:
        manifest = read_manifest(source)
        write_checkpoint(target, manifest, {name: read_file(source, manifest, name) for name in manifest.sha256})
    except Damaged as error:
        logger.warning("%s It was not copied to %s.", error, target)


def _changes(earlier: Config, now: Config) -> list[str]:
    differences = earlier.shareable().differences(now.shareable())
    # A file of weights may have moved, as it does between notebook sessions.
    for key in ("model.weights", "model.weights_backbone"):
        if len({PurePath(str(each)).name for each in differences.get(key, ())}) == 1:
            del differences[key]
    shown = {key: ["unset" if each is None else each for each in pair] for key, pair in differences.items()}
    return [f"{key} was {old}, and is now {new}" for key, (old, new) in shown.items() if not key.startswith(_FREE)]


def _refused(earlier: Config, now: Config) -> list[str]:
    toggles_average = bool(earlier.optimizer.ema) != bool(now.optimizer.ema)
    fixed = (*_FIXED, "optimizer.ema") if toggles_average else _FIXED
    return [change for change in _changes(earlier, now) if change.startswith(fixed)]


def _batch_advice(changes: Sequence[str]) -> str:
    is_about_batch = any(change.startswith("train.batch_size") for change in changes)
    return " To use less memory, keep the batch and raise train.micro_batches." if is_about_batch else ""


def _listed(lines: Sequence[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)
