"""A run's checkpoints: which there are, which to read, and which to keep."""

import logging
import re
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from tpu_detection.core.storage import Location
from tpu_detection.core.versioned import TooNew
from tpu_detection.errors import InputError
from tpu_detection.runs.checkpoint import MANIFEST, WEIGHTS, Damaged, read_manifest, remove_checkpoint

logger = logging.getLogger(__name__)

Content = TypeVar("Content")
CHECKPOINTS = "checkpoints"


def checkpoint_at(run: Location, step: int) -> Location:
    return run / CHECKPOINTS / f"step-{step:08d}"


def saved_steps(run: Location) -> list[int]:
    """Those whose save was completed, oldest first."""
    return [step for step in _begun_steps(run) if MANIFEST in checkpoint_at(run, step).names()]


def find_checkpoints(place: Location) -> list[Location]:
    """place: a run folder or one checkpoint. Oldest first."""
    if place.name in (MANIFEST, WEIGHTS) or (place.name == CHECKPOINTS and saved_steps(place.parent)):
        place = place.parent
    if MANIFEST in (names := place.names()):
        return [place]
    if steps := saved_steps(place):
        return [checkpoint_at(place, step) for step in steps]
    exists = names or (not place.is_remote and place.path.exists())
    cause = "holds no checkpoint" if exists else "does not exist"
    raise InputError(f"{place} {cause}. Give the --out folder of a run that has saved a checkpoint.")


def read_latest(folders: Sequence[Location], read: Callable[[Location], Content]) -> tuple[Location, Content]:
    """The last of the checkpoints that is not damaged."""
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
    """Keep the last `keep` up to the step `latest`, and the steps in `also`. Unfinished saves go too.

    Later steps were found damaged. They stay until they are written again. A newer release's stay too.
    """
    saved = saved_steps(run)
    kept = [step for step in saved if step <= latest][-keep:]
    for step in _begun_steps(run):
        is_spare = step <= latest and step not in kept and step not in also
        if step not in saved or (is_spare and not _is_too_new(checkpoint_at(run, step))):
            remove_checkpoint(checkpoint_at(run, step))


def _is_too_new(folder: Location) -> bool:
    try:
        read_manifest(folder)
    except (TooNew, Damaged) as error:
        return isinstance(error, TooNew)
    return False


def _begun_steps(run: Location) -> list[int]:
    return sorted(int(name[5:]) for name in (run / CHECKPOINTS).names() if re.fullmatch(r"step-\d{8,}", name))
