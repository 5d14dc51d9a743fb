"""Find the earlier run that a command resumes, and check that it may."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath

from tpu_detection.config import Config
from tpu_detection.data.splitting.saved_split import SPLIT_FILE, SavedSplit
from tpu_detection.data.training_data import TrainingData
from tpu_detection.errors import InputError
from tpu_detection.runs.checkpoint import (
    PROGRESS,
    Damaged,
    Progress,
    Snapshot,
    read_file,
    read_manifest,
    read_snapshot,
    write_checkpoint,
)
from tpu_detection.runs.checkpoint_store import CHECKPOINTS, checkpoint_at, find_checkpoints, read_latest, saved_steps
from tpu_detection.runs.run_folder import RunRecord, default_folder, record_in
from tpu_detection.runtime.hosts import Hosts
from tpu_detection.storage.location import Location
from tpu_detection.training.planning.request import Request

logger = logging.getLogger(__name__)

_MAY_CHANGE = (
    "tpu",
    "checkpoint.",
    "data.object_slots",
    "data.workers",
    "data.skip_bad_images",
    "data.encoding",
    "train.micro_batches",
)
"""These keys may change in any rerun. They fit a run to its hardware, or the data's digest shows their effect."""
_FIXED = ("model.", "data.", "train.batch_size", "optimizer.name")
"""The saved tensors or the position in the data depend on these keys. With --resume-from the others may change."""
_FOLLOW_THE_BATCH = {"optimizer.lr", "schedule.warmup_steps", "train.epochs", "train.eval_every"}


@dataclass(frozen=True)
class EarlierRun:
    """The run in the output folder, or else the checkpoint that --resume-from names."""

    folder: Location
    config: Config
    digests: tuple[str, str]
    """The data's `digest` and `content_digest`."""
    split: SavedSplit | None
    """None if the run was stopped before it had written split.json."""
    is_rerun: bool = False
    """True if the same command began the run, which then keeps all its settings."""


def find_run(
    request: Request,
    out: Location | str,
    source: Location | None,
    overwrite: bool,
    hosts: Hosts,
    has_same_data: Callable[[EarlierRun], bool],
) -> tuple[Request, Location, EarlierRun | None]:
    """Return the request, the output folder and the run to resume. This alone decides whether a command is a rerun.

    out: the output folder, or else the name for a default one, where `has_same_data` tells the candidates apart.
    source: the value of --resume-from. A request without a config gets that run's.
    """
    given = out if isinstance(out, Location) and not overwrite else None
    checkpoint = hosts.on_first(lambda: _checkpoint_to_resume(given, source)) if source else None
    if checkpoint and request.config is None:
        # The saved tensors depend on the model and the data, so those keys are not recomputed.
        derived = {k: v for k, v in checkpoint.config.derived.items() if not k.startswith(("model", "data"))}
        request = request.with_config_of_run(checkpoint.config, derived)

    def run_in(folder: Location, record: RunRecord) -> EarlierRun:
        split = _split_in(folder) or (checkpoint.split if checkpoint else None)
        is_rerun = request.began(record.request, record.config)
        return EarlierRun(folder, record.config, (record.data_digest, record.content_digest), split, is_rerun)

    def is_own(folder: Location, record: RunRecord) -> bool:
        return (run := run_in(folder, record)).is_rerun and run.split is not None and has_same_data(run)

    def find() -> tuple[Location, EarlierRun | None]:
        folder = out if isinstance(out, Location) else default_folder(PurePath(out).stem, is_own)
        if overwrite and checkpoint:
            check_not_replaced(folder, checkpoint.folder)
        record = None if overwrite else record_in(folder)
        return folder, run_in(folder, record) if record else checkpoint

    return request, *hosts.on_first(find)


def _checkpoint_to_resume(out: Location | None, source: Location) -> EarlierRun:
    """Prefer the checkpoints of `out`. Once it has any, `source` need not exist."""
    folder, manifest = read_latest((_checkpoints_in(out) if out else []) or find_checkpoints(source), read_manifest)
    config = manifest.config
    with suppress(InputError):  # A checkpoint holds no paths, but its run may still say where the weights were.
        if (record := record_in(folder.parent.parent)) and record.config.shareable() == config:
            config = record.config
    return EarlierRun(folder, config, (manifest.data_digest, manifest.content_digest), _split_in(folder))


def _checkpoints_in(run: Location) -> list[Location]:
    return [checkpoint_at(run, step) for step in saved_steps(run)]


def _split_in(folder: Location) -> SavedSplit | None:
    return SavedSplit.read(folder) if SPLIT_FILE in folder.names() else None


def read_state(
    own: Location | None, source: Location | None, *, download: bool = True
) -> tuple[Snapshot | None, Location | None]:
    """Return the latest state of the run `own`, or else that of `source` with the folder that it was read from.

    Unless `download` is set, the state of a remote checkpoint comes without its tensors.
    """

    def read(folder: Location) -> Snapshot:
        if download or not folder.is_remote:
            return read_snapshot(folder)
        manifest = read_manifest(folder)
        return Snapshot(manifest, {}, {}, Progress.model_validate_json(read_file(folder, manifest, PROGRESS)))

    if own and (folders := _checkpoints_in(own)):
        return read_latest(folders, read)[1], None
    return read_latest(find_checkpoints(source), read)[::-1] if source else (None, None)


def check_not_replaced(out: Location, start: Location) -> None:
    """Refuse to overwrite the checkpoint `start`, from which the run's weights are read."""
    start_name, prefix = (str(p if p.is_remote else p.path.resolve()) for p in (start, out / CHECKPOINTS / "step-"))
    if start_name.startswith(prefix):
        raise InputError(f"--overwrite would remove {start}, which this run starts from. Choose another --out.")


def check_same_run(folder: Location, earlier: RunRecord, now: Config, data: TrainingData) -> None:
    way_out = "start anew with another --out, or replace the run with --overwrite."
    if not data.matches(earlier.data_digest, earlier.content_digest):
        keys = [change for change in _changes(earlier.config, now) if change.startswith("data.")]
        raise InputError(
            f"{folder} holds a run on other images, labels or splits.{_listed(keys)} Restore them, {way_out}"
        )
    if changes := _changes(earlier.config, now):
        other = f" To resume with the changes, give another --out and --resume-from {folder}."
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
            f"A run cannot resume from {source} with these changes:{_listed(refused)}\n"
            f"Restore them, or leave out --resume-from.{_batch_advice(refused)}"
        )
    if changes := _changes(earlier, now):
        logger.warning("Resuming from %s with other settings:%s", source, _listed(changes))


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
    return [
        f"{key} was {old}, and is now {new}" for key, (old, new) in shown.items() if not key.startswith(_MAY_CHANGE)
    ]


def _refused(earlier: Config, now: Config) -> list[str]:
    toggles_average = bool(earlier.optimizer.ema) != bool(now.optimizer.ema)
    fixed = (*_FIXED, "optimizer.ema") if toggles_average else _FIXED
    return [change for change in _changes(earlier, now) if change.startswith(fixed)]


def _batch_advice(changes: Sequence[str]) -> str:
    keys = {change.partition(" ")[0] for change in changes}
    is_about_batch = keys - _FOLLOW_THE_BATCH == {"train.batch_size"}
    return " To use less memory, keep the batch and raise train.micro_batches." if is_about_batch else ""


def _listed(lines: Sequence[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)
