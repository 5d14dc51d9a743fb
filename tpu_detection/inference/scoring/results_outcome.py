"""Pair a results file with its annotations. That needs no model and no images."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tpu_detection.core.records import Detection, Split
from tpu_detection.data.classes.choice import joined_as_in, new_names
from tpu_detection.data.dataset import DataSet
from tpu_detection.data.identity.history import History
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.pixels.images import load_image
from tpu_detection.data.reading.merging import Place, chosen_classes, read_and_warn, scored_split
from tpu_detection.data.splitting.saved_split import SPLIT_FILE, SavedSplit, split_file_of
from tpu_detection.errors import InputError
from tpu_detection.evaluation.metrics import Task, require_objects
from tpu_detection.evaluation.outcome import Outcome, relabelled
from tpu_detection.evaluation.results import ResultsFile
from tpu_detection.inference.scoring.planned_outcome import PlannedOutcome, data_places
from tpu_detection.runs.run_folder import RESULTS
from tpu_detection.storage.location import Location
from tpu_detection.wording import counted

logger = logging.getLogger(__name__)


def plan_results(
    results: str | Path, data: Place | Sequence[Place], *, split: str | None, options: ReadOptions
) -> PlannedOutcome:
    """Match the file's detections with the annotations, for each task that both of them have."""
    places = data_places(data)
    file = ResultsFile(results)
    if options.keypoints is None and file.has_keypoints:
        options = replace(options, keypoints=True)
    datasets = [read_and_warn(place, options, need_images=False) for place in places]
    history = _history_in(file, results) or _history_beside(Path(results), datasets)

    def scored(sets: Sequence[DataSet]) -> Split:
        """Return the images to score. A run's own results do not cover those added to its data since."""
        unseen = scored_split(sets, split, history)
        if split is None and Path(results).name == RESULTS:
            held_out = tuple(record for record in unseen.records if history.side(record) == "held out")
            return replace(unseen, records=held_out or unseen.records)
        return unseen

    truth = scored(chosen_classes(datasets, options.classes))
    require_objects(truth, "Name another --split, or give other annotations.")

    objects = (each for record in truth.records for each in record.annotations)
    tasks: list[Task] = ["box"]
    optional: dict[Task, tuple[bool, bool]] = {
        "mask": (file.has_masks, any(each.segmentation for each in objects)),
        "keypoint": (file.has_keypoints, truth.keypoints is not None),
    }
    for task, (predicted, labelled) in optional.items():
        if labelled and (predicted or file.is_empty):
            tasks.append(task)
        elif predicted:
            logger.warning(f"{results} has {task}s but the labels have none, so they are not scored.")

    if file.predictions or len(datasets) > 1 or not options.classes:
        names = file.predictions.classes if file.predictions else ()
        renaming = new_names(options.classes or (), names)
        truth = joined_as_in(truth, [renaming.get(name, name) for name in names])
        detections = file.detections(truth, renaming)
    else:
        detections = _renamed(file, scored(datasets), truth, options.classes)

    def finish(chosen: Split) -> Outcome:
        logger.info("Scoring %s.", counted(len(chosen.records), "image"))
        if missed := sum(bool(each.annotations) and not detections[each.image_id] for each in chosen.records):
            logger.warning(
                f"{missed} of {len(chosen.records)} images have objects but no detections, and count as "
                "missed. If the results cover only a part of the set, give annotations for that part alone."
            )
        found = {record.image_id: detections[record.image_id] for record in chosen.records}
        return Outcome(chosen, found, tasks, lambda record: load_image(record.path))

    return PlannedOutcome(truth, tasks, history, finish)


def _history_in(file: ResultsFile, path: str | Path) -> History | None:
    stored = file.predictions.trained_on if file.predictions else None
    try:
        return History.from_dict(stored) if stored else None
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: trained_on is damaged ({error}). Predict again.") from None


def _history_beside(results: Path, datasets: Sequence[DataSet]) -> History:
    """Return the history that was saved with the results, or that of the run in whose folder they lie.

    If the labels come without their images, the history recognises images by name.
    """
    names = [name for name in (split_file_of(results), SPLIT_FILE) if results.with_name(name).is_file()]
    if not names:
        return History()
    saved = SavedSplit.read(Location.of(results.parent), names[0])
    has_images = all(record.digests for each in datasets for split in each.splits.values() for record in split.records)
    return saved.history if has_images else saved.history_by_name


def _renamed(file: ResultsFile, stored: Split, truth: Split, choice: Sequence[str]) -> dict[int | str, list[Detection]]:
    """Return the detections with the labels of `truth`. The file's category ids are those of `stored`."""
    names = new_names(choice, stored.classes)
    labels = {old: truth.classes.index(names[name]) + 1 for old, name in enumerate(stored.classes, 1) if name in names}
    found = file.detections(stored)
    return {key: relabelled(found.get(key, ()), labels) for key in (record.image_id for record in truth.records)}
