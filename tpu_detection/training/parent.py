"""Score the checkpoint that a run started from, its parent, on the images that the run is scored on."""

import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tpu_detection.config import Config
from tpu_detection.core.class_names import matching_labels
from tpu_detection.data.classes.choice import new_names, renamed
from tpu_detection.data.training_data import TrainingData
from tpu_detection.errors import InputError
from tpu_detection.evaluation.metrics import score
from tpu_detection.evaluation.outcome import Outcome
from tpu_detection.inference.ready_detector import open_detector
from tpu_detection.inference.scoring.common_ground import narrowed
from tpu_detection.inference.scoring.model_outcome import prepare_detection
from tpu_detection.runs.checkpoint import WEIGHTS, Parent, read_manifest
from tpu_detection.runs.checkpoint_store import BEST, checkpoint_title, find_checkpoints
from tpu_detection.runs.saved_model import identify
from tpu_detection.runtime.device import Device
from tpu_detection.storage.location import Location

logger = logging.getLogger(__name__)


class _NotComparable(InputError):
    """The message holds no path, so it may go into metrics.json and the report."""


def identify_parent(config: Config) -> Parent | None:
    """Note which checkpoint `--weights` names now. Exports, files and published models are no parents."""
    if (place := config.model.weights_place) and not place.startswith("hf://"):
        with suppress(InputError):
            kind, found = identify(Location.of(place), to_train=True)
            if kind == "checkpoint":
                manifest = read_manifest(folder := find_checkpoints(found)[-1])
                return Parent(name=checkpoint_title(folder, manifest.step), sha256=manifest.sha256.get(WEIGHTS, ""))
    return None


def compare_with_parent(
    parent: Parent, config: Config, data: TrainingData, device: Device, own: Outcome | None, limit: int
) -> dict[str, Any] | None:
    """Return the `parent` entry of metrics.json. Every host must call this, but only the first has `own` and a result.

    It raises no error: the run is finished, whatever has become of its parent.
    """
    try:
        theirs = _detect(parent, config, data, device, limit)
        return {"name": parent.name, **_side_by_side(own, theirs, limit)} if own else None
    except Exception as error:
        if own is None:
            return None
        logger.warning("The run is not compared with its parent, %s. %s", parent.name, error)
        cause = str(error) if isinstance(error, _NotComparable) else "It could not be run on these images."
        return not_compared(parent, cause)


def not_compared(parent: Parent, cause: str) -> dict[str, Any]:
    return {"name": parent.name, "not_compared": cause}


def _detect(parent: Parent, config: Config, data: TrainingData, device: Device, limit: int) -> Outcome:
    """Run the parent with its own preprocessing, on the validation images that neither model was trained on."""
    detector = open_detector(device.hosts.on_first(lambda: _find(parent, config)), device=device, precision=None)
    renaming = new_names(config.data.classes or (), detector.classes)
    names = [name if name in data.val.classes else renaming.get(name, name) for name in detector.classes]
    # A class that the parent never learnt would lower its mean, and hide what the run has lost on the others.
    shared = tuple(
        data.val.classes[label - 1] for label in sorted({*matching_labels(names, data.val.classes).values()})
    )
    history = detector.history() | data.saved_split.history
    unseen = tuple(record for record in data.val.records if history.side(record) != "trained")
    truth = renamed(replace(data.val, records=unseen), dict(zip(shared, shared, strict=True)), shared)
    if all(each.crowd for record in truth.records for each in record.annotations):
        raise _NotComparable("No validation image that is new to both has an object of a class that both know.")
    has_same_task = detector.task == data.task and (detector.keypoints is None or detector.keypoints == data.keypoints)
    # An image that only one host refused would leave the others waiting, so none is refused.
    detector = replace(detector, has_explicit_range=True)
    task = data.task if has_same_task else "box"
    logger.info("Scoring the run's parent, %s.", parent.name)
    run = prepare_detection(detector, names, truth, task, "the run's data", max_detections=limit, skip_bad=True)
    return run(truth)


def _find(parent: Parent, config: Config) -> str:
    """Return the parent's folder. Its run may have saved further checkpoints since."""
    with suppress(InputError):
        place = Location.of(config.model.weights_place or "")
        for folder in reversed(find_checkpoints(place.parent if place.name == BEST and not place.names() else place)):
            with suppress(InputError):
                if read_manifest(folder).sha256.get(WEIGHTS) == parent.sha256:
                    return folder.text
    raise _NotComparable("Its checkpoint is no longer where --weights found it.")


def _side_by_side(own: Outcome, theirs: Outcome, limit: int) -> dict[str, Any]:
    records = tuple(record for record in own.truth.records if record.image_id in theirs.detections)
    shared = theirs.truth.classes
    ours = narrowed(own, replace(own.truth, records=records), dict(zip(shared, shared, strict=True)))
    before, after = (
        score(ours.truth, {key: each.detections[key] for key in ours.detections}, theirs.tasks, limit).summary
        for each in (theirs, ours)
    )
    key = f"{theirs.tasks[-1]}_ap"
    return {
        "images": len(records),
        "classes_left_out": [name for name in own.truth.classes if name not in shared],
        "scores": before,
        "own_scores": after,
        "metric": key,
        "is_worse": round(after[key], 1) < round(before[key], 1),
    }
