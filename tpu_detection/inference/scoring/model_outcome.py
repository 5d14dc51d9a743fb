"""Run a model on labelled images, and give its detections the labels of those images."""

import logging
import os
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
from torch import nn

from tpu_detection.config import Task
from tpu_detection.core.class_names import match_names, matching_labels
from tpu_detection.core.input_checks import check_class_names
from tpu_detection.core.records import Detection, KeypointSchema, Record, Split
from tpu_detection.core.tiling import check_tile
from tpu_detection.credentials import without_secrets
from tpu_detection.data.classes.choice import joined_as_in, new_names, with_classes
from tpu_detection.data.crowding import most_objects
from tpu_detection.data.dataset import DataSet
from tpu_detection.data.identity.history import History
from tpu_detection.data.loading.examples import read_pixels
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.pixels.bands import UnknownDepth
from tpu_detection.data.pixels.images import ImageReader, load_image
from tpu_detection.data.reading.early_reading import EARLY_ENCODING, EarlyReading
from tpu_detection.data.reading.merging import Place, chosen_classes, read_and_warn, scored_split
from tpu_detection.data.vanishing import tile_at_trained_scale, warn_of_vanishing
from tpu_detection.errors import InputError
from tpu_detection.evaluation.metrics import Detections, require_objects
from tpu_detection.evaluation.outcome import Outcome
from tpu_detection.inference.batching import Predicts
from tpu_detection.inference.ready_detector import ReadyDetector, open_detector
from tpu_detection.inference.scoring import saved_results
from tpu_detection.inference.scoring.planned_outcome import PlannedOutcome, data_places
from tpu_detection.process.prefetch import THREADS, Result, prefetch
from tpu_detection.process.progress import progress_bar
from tpu_detection.runtime.hosts import Hosts
from tpu_detection.wording import counted

logger = logging.getLogger(__name__)

_WAITING_PIXELS = 200_000_000


def plan_model(
    model: nn.Module | str | os.PathLike[str],
    data: Place | Sequence[Place],
    *,
    classes: Sequence[str] | None = None,
    split: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    max_detections: int | None = None,
    save_results: str | os.PathLike[str] | None = None,
    options: ReadOptions | None = None,
    tile: int | None = None,
    pixel_range: Sequence[float] | None = None,
) -> PlannedOutcome:
    """Open the model, choose the images to score and make every check. The arguments are those of `evaluate`."""
    check_class_names(classes)
    places = data_places(data)
    destination = None if save_results is None else saved_results.check_destination(save_results)
    detector = open_detector(model, device=device, precision=precision, classes=classes).with_pixel_range(pixel_range)
    check_tile(tile or None)
    task, name = detector.task, without_secrets(" and ".join(places))

    options = options or ReadOptions()
    datasets = [_read_for(detector, place, options, task) for place in places]
    if options.classes:
        datasets = chosen_classes(datasets, options.classes)
    else:  # The run's choice may name classes that this data lacks.
        datasets = [with_classes(dataset, detector.data.classes) for dataset in chosen_classes(datasets, None)]
    if task == "mask" and not all(dataset.has_masks for dataset in datasets):
        logger.warning("Not every object in %s has a mask, so only boxes are scored.", name)
        task = "box"
    history = _history(detector, is_needed=split is None)
    truth = scored_split(datasets, split, history)
    renaming = new_names(options.classes or (), detector.classes)
    names = [renaming.get(each, each) for each in detector.classes]
    truth = joined_as_in(truth, names)
    skip_bad = options.skip_bad_images or detector.data.skip_bad_images
    run = prepare_detection(detector, names, truth, task, name, tile, max_detections, skip_bad)

    def finish(chosen: Split) -> Outcome:
        outcome = run(chosen)
        if destination and detector.hosts.is_first:
            saved_results.save(destination, outcome.truth, outcome.detections, datasets if split is None else ())
        return outcome

    return PlannedOutcome(truth, scored_tasks(task), history, finish, detector)


def prepare_detection(
    detector: ReadyDetector,
    names: Sequence[str],
    truth: Split,
    task: Task,
    source: str,
    tile: int | None = None,
    max_detections: int | None = None,
    skip_bad: bool = False,
) -> Callable[[Split], Outcome]:
    """Check that the model fits `truth`, and return a function that detects in all or some of its images.

    names: the model's classes as the data calls them. source: what messages call the data.
    """
    labels = _match_classes(names, truth, source)
    require_objects(truth, "Name another --split, or use `predict`.")
    points = _match_keypoints(detector.keypoints, truth, source) if detector.keypoints and task == "keypoint" else []

    def run(chosen: Split) -> Outcome:
        side = detector.tile(tile)
        if tile is None and detector.data.tile is None and detector.scale:
            side = tile_at_trained_scale(chosen.records, detector.inputs, detector.scale)
        warn_of_vanishing(chosen.records, detector.inputs, side, detector.scale)
        logger.info("Scoring %s.", counted(len(chosen.records), "image"))
        most = most_objects(chosen.records, side)
        with detector.reaching(min(most, max_detections or most)):
            by_image = detect(detector.tiled_predictor(side), chosen, detector.hosts, detector.images, skip_bad)
        detections = {
            image: [_translate(each, labels[each.label], points) for each in found if each.label in labels]
            for image, found in by_image.items()
        }
        read = replace(chosen, records=tuple(record for record in chosen.records if record.image_id in detections))
        return Outcome(
            read, detections, scored_tasks(task), lambda record: load_image(record.path, detector.images.ranges)
        )

    return run


def detect(predictor: Predicts, split: Split, hosts: Hosts, images: ImageReader, skip_bad: bool = False) -> Detections:
    """Detect in a split's images. Each runs on one host, and all hosts get all results. Skipped images have none."""
    own, records = {}, hosts.share(split.records)

    def read(record: Record) -> tuple[int | str, np.ndarray | None]:
        try:
            return record.image_id, read_pixels(record, images)
        except UnknownDepth:
            raise
        except InputError as error:
            if not skip_bad:
                raise InputError(f"{error} Or go on without such images, with --skip-bad-images.") from error
            logger.warning("Skipping a bad image, which is not scored. %s", error)
            return record.image_id, None

    loaded = read_ahead(read, records)
    with (
        closing(loaded),
        progress_bar("Evaluating", len(records), "image", leave=False, delay=2, disable=not hosts.is_first) as bar,
    ):
        for image_id, found in predictor.predict((key, pixels) for key, pixels in loaded if pixels is not None):
            own[image_id] = found
            bar.update()
    return {image_id: found for share in hosts.gather(own) for image_id, found in share.items()}


def read_ahead(read: Callable[[Record], Result], records: Sequence[Record]) -> Generator[Result, None, None]:
    """Yield `read(record)` for each record. Decoded images wait in memory, so fewer threads read large ones."""
    largest = max((record.height * record.width for record in records), default=1)
    return prefetch(read, records, min(max(_WAITING_PIXELS // largest, 1), THREADS))


def scored_tasks(task: Task) -> list[Task]:
    return ["box"] if task == "box" else ["box", task]


def _history(detector: ReadyDetector, is_needed: bool) -> History:
    try:
        return detector.history()
    except InputError:
        if is_needed:
            raise
        logger.warning("The model's split.json cannot be read, so it is not known which images it was trained on.")
        return History()


def _read_for(detector: ReadyDetector, path: Place, options: ReadOptions, task: Task) -> DataSet:
    """Read the labels as the run did. A run of the first two releases may read its own data by their laxer rules."""
    run = detector.data
    chosen = replace(ReadOptions.of(run, task == "keypoint"), **options.as_settings())
    try:
        if (run.format and not options.format) or (run.columns and not options.columns):
            with suppress(InputError):  # Other data than the run's may come in another format.
                return read_and_warn(path, chosen)
        return read_and_warn(path, replace(chosen, format=options.format, columns=options.columns))
    except InputError:
        with suppress(InputError):
            if detector.is_early():
                chosen = replace(chosen, encoding=chosen.encoding or EARLY_ENCODING)
                dataset, history = read_and_warn(path, EarlyReading(**vars(chosen))), detector.history()
                if any(history.side(record) for split in dataset.splits.values() for record in split.records):
                    return dataset
        raise


def _match_classes(names: Sequence[str], truth: Split, path: str | os.PathLike[str]) -> dict[int, int]:
    """Map each of the model's labels to the data set's label for the same name."""
    if tuple(names) == truth.classes:
        return {label: label for label in range(1, len(names) + 1)}
    if not (labels := matching_labels(names, truth.classes)):
        raise InputError(
            f"The model's classes {list(names[:10])} and those of {path}, {list(truth.classes[:10])}, "
            "have no name in common. Give the labels the model's names with --classes OLD=NEW, or use other data."
        )
    if unknown := [name for label, name in enumerate(truth.classes, 1) if label not in labels.values()]:
        logger.warning("The model has no class named %s, so these count as missed.", ", ".join(map(repr, unknown)))
    return labels


def _match_keypoints(own: KeypointSchema, truth: Split, path: str | os.PathLike[str]) -> list[int]:
    """Return the model's index of each of the data set's keypoints: by name if the names agree, else in order."""
    names, count = truth.keypoints.names if truth.keypoints else (), len(own.names)
    if count != len(names):
        raise InputError(f"The model has {count} keypoints and {path} has {len(names)}. Use matching labels.")
    if len(same := match_names(names, own.names)) == count:
        return [own.names.index(same[name]) for name in names]
    return list(range(count))


def _translate(detection: Detection, label: int, points: list[int]) -> Detection:
    keypoints = detection.keypoints[points] if points and detection.keypoints is not None else None
    return replace(detection, label=label, keypoints=keypoints)
