"""List a run's checkpoints, choose the one to read, and remove those that are no longer needed."""

import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tpu_detection.errors import InputError
from tpu_detection.runs.checkpoint import MANIFEST, WEIGHTS, Damaged, read_manifest, remove_checkpoint
from tpu_detection.runs.logbook import LOG, read_log
from tpu_detection.storage.location import Location
from tpu_detection.storage.versioned_json import TooNew

logger = logging.getLogger(__name__)

Content = TypeVar("Content")
CHECKPOINTS, BEST = "checkpoints", "best"


def checkpoint_at(run: Location, step: int) -> Location:
    return run / CHECKPOINTS / f"step-{step:08d}"


def run_of(checkpoint: Location) -> Location | None:
    """Return the run that a checkpoint's folder lies in, or None if it has been taken out."""
    return checkpoint.parent.parent if checkpoint.parent.name == CHECKPOINTS else None


def checkpoint_title(checkpoint: Location, step: int) -> str:
    """Name a checkpoint without its path, as in "mine at step 500"."""
    return f"{(run_of(checkpoint) or checkpoint).title} at step {step}"


def saved_steps(run: Location) -> list[int]:
    """Return the steps whose checkpoints are complete, oldest first."""
    return [step for step in _begun_steps(run) if MANIFEST in checkpoint_at(run, step).names()]


def find_checkpoints(place: Location, or_file: bool = False) -> list[Location]:
    """Return the checkpoints, oldest first, that a run folder, a checkpoint's folder or RUN/best refers to.

    or_file: the caller would also take a file of weights, which an error then mentions.
    """
    if place.name in (MANIFEST, WEIGHTS) or (place.name == CHECKPOINTS and saved_steps(place.parent)):
        place = place.parent
    if MANIFEST in (names := place.names()):
        return [place]
    if steps := saved_steps(place):
        return [checkpoint_at(place, step) for step in steps]
    if place.name == BEST and (steps := saved_steps(place.parent)):
        return [_best_checkpoint(place.parent, steps)]
    if (named := re.fullmatch(r"step-(\d+)", place.name)) and (steps := saved_steps(run := place.parent.parent)):
        if int(named[1]) not in steps:
            raise InputError(f"{run} has no checkpoint of step {int(named[1])}. It has those of steps {steps}.")
        return [checkpoint_at(run, int(named[1]))]
    if Path(place.name).stem in (BEST, "last") and saved_steps(place.parent):
        raise InputError(f"{place} does not exist. Give {place.parent / BEST}, or {place.parent} for the last step.")
    exists = names or (not place.is_remote and place.path.exists())
    cause = "holds no checkpoint" if exists else "does not exist"
    hint = _transformers_hint(place, names)
    other = ", or a file of weights (.pth or .safetensors)" if or_file else ""
    raise InputError(f"{place} {cause}. Give the --out folder of a run that has saved a checkpoint{other}.{hint}")


def _transformers_hint(place: Location, names: Sequence[str]) -> str:
    if steps := [int(found[1]) for name in names if (found := re.fullmatch(r"checkpoint-(\d+)", name))]:
        return f" For a model of transformers' Trainer, give {place / f'checkpoint-{max(steps)}'}."
    if "config.json" in names:
        return " A model of transformers needs its weights beside config.json, and starts a run as --weights."
    if "preprocessor_config.json" in names:
        return " A model of transformers needs its config.json."
    is_repository = not names and re.fullmatch(r"\w[\w.-]*/[\w.-]+", place.text) and not place.parent.path.exists()
    return f" For a model on the Hugging Face Hub, write hf://{place.text}." if is_repository else ""


def best_step(history: Sequence[Mapping[str, Any]], task: str) -> int | None:
    """Return the step with the highest AP on the model's own task. The later one wins a tie."""
    rows = [row for row in history if row.get(f"{task}_ap") is not None]
    return max(rows, key=lambda row: (row[f"{task}_ap"], row["step"]))["step"] if rows else None


def _best_checkpoint(run: Location, steps: Sequence[int]) -> Location:
    """Find the best checkpoint in the log, since a checkpoint is written before it is scored."""
    task = read_latest([checkpoint_at(run, step) for step in steps], read_manifest)[1].config.model.task
    if (best := best_step([row for row in read_log(run) if row["step"] in steps], task)) is None:
        raise InputError(f"The {LOG} of {run} has no evaluation yet, so there is no best. Give {run} for its latest.")
    return checkpoint_at(run, best)


def read_latest(folders: Sequence[Location], read: Callable[[Location], Content]) -> tuple[Location, Content]:
    """Read the newest checkpoint that is not damaged."""
    faults = []
    for folder in reversed(folders):
        try:
            content = read(folder)
        except Damaged as error:
            faults.append(str(error))
            continue
        for fault in faults:
            logger.warning("%s Falling back to %s.", fault, folder)
        return folder, content
    raise InputError(" ".join([*faults, "No sound checkpoint is left. Copy one again, or train in a new folder."]))


def prune(run: Location, latest: int, keep: int, also: Collection[int | None]) -> None:
    """Remove all checkpoints but the last `keep` up to step `latest`, and those in `also`. Remove unfinished ones too.

    Checkpoints after `latest` were found damaged, and stay until they are rewritten. So do those of a newer release.
    """
    saved = saved_steps(run)
    kept = [step for step in saved if step <= latest][-keep:]
    for step in _begun_steps(run):
        is_spare = step <= latest and step not in kept and step not in also
        if step not in saved or (is_spare and not _is_too_new(checkpoint_at(run, step))):
            remove_checkpoint(checkpoint_at(run, step))


def remove_checkpoints(run: Location) -> None:
    for step in _begun_steps(run):
        remove_checkpoint(checkpoint_at(run, step))


def _is_too_new(folder: Location) -> bool:
    try:
        read_manifest(folder)
    except (TooNew, Damaged) as error:
        return isinstance(error, TooNew)
    return False


def _begun_steps(run: Location) -> list[int]:
    return sorted(int(name[5:]) for name in (run / CHECKPOINTS).names() if re.fullmatch(r"step-\d{8,}", name))
