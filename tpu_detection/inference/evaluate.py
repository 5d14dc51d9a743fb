"""Score a model on labelled images."""

import logging
import os
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace

from torch import nn

from tpu_detection.config import DataConfig, Task
from tpu_detection.core.prefetch import prefetch
from tpu_detection.core.progress import progress_bar
from tpu_detection.core.records import Detection, KeypointSchema, Split
from tpu_detection.data import training_data
from tpu_detection.data.dataset import DataSet
from tpu_detection.data.images import load_pixels
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.saved_split import SavedSplit, named_split, validation_split
from tpu_detection.errors import InputError
from tpu_detection.evaluation.metrics import COCO_MAX_DETECTIONS, Detections, score
from tpu_detection.evaluation.results import write_results
from tpu_detection.inference.predictor import Predicts
from tpu_detection.inference.sources import open_detector
from tpu_detection.runtime.hosts import Hosts

logger = logging.getLogger(__name__)


def evaluate(
    model: nn.Module | str | os.PathLike[str],
    data: str | os.PathLike[str],
    *,
    classes: Sequence[str] | None = None,
    split: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    max_detections: int | None = None,
    save_results: str | os.PathLike[str] | None = None,
    options: ReadOptions | None = None,
) -> dict[str, float]:
    """COCO's metrics on the data set at the path `data`, from 0 to 100. Classes are matched by name.

    model: a run folder, an export, or a model, which is moved to the device. One that has not been through `train`
        or `load` needs `classes`, the names of labels 1, 2 and so on.
    split: by default the validation split, or else the images that the run held out.
    """
    training_data.check_class_names(classes)
    if not isinstance(data, str | os.PathLike):
        raise InputError(f"data is a {type(data).__name__}. Give the path of a labelled data set.")
    detector = open_detector(model, device=device, precision=precision, classes=classes)
    task, hosts = detector.task, detector.hosts

    dataset = _read(data, detector.data, options, task)
    if task == "mask" and not dataset.has_masks:
        logger.warning("Not every object in %s has a mask, so only boxes are scored.", data)
        task = "box"
    if split is None:
        folder = detector.folder
        truth = validation_split(dataset, hosts.on_first(lambda: SavedSplit.read(folder) if folder else None))
    else:
        truth = named_split(dataset, split)
    labels = _match_classes(detector.classes, truth, data)
    points = _match_keypoints(detector.keypoints, truth, data) if detector.keypoints else []

    predictor = detector.predictor()
    logger.info("Scoring %d images.", len(truth.records))
    detections = {
        image: [_translate(each, labels[each.label], points) for each in found if each.label in labels]
        for image, found in detect(predictor, truth, hosts, detector.channels).items()
    }
    if save_results is not None and hosts.is_first:
        write_results(os.fspath(save_results), truth, detections)
    limit = detection_limit(detector.max_detections) if max_detections is None else max_detections
    return score(truth, detections, scored_tasks(task), limit).summary


def detect(predictor: Predicts, split: Split, hosts: Hosts, channels: int = 3) -> Detections:
    """Each image is run on one host, and every host gets all the detections."""
    own, records = {}, hosts.share(split.records)
    images = prefetch(lambda record: (record.image_id, load_pixels(record.path, channels)), records)
    with closing(images), progress_bar("Evaluating", len(records), "image", leave=False, delay=2) as bar:
        for image_id, found in predictor.predict(images):
            own[image_id] = found
            bar.update()
    return {image_id: found for share in hosts.gather(own) for image_id, found in share.items()}


def scored_tasks(task: Task) -> list[Task]:
    return ["box"] if task == "box" else ["box", task]


def detection_limit(detections_an_image: int) -> int:
    """COCO's, unless the model was built for images with more objects."""
    return max(COCO_MAX_DETECTIONS, detections_an_image)


def _read(path: str | os.PathLike[str], run: DataConfig, options: ReadOptions | None, task: Task) -> DataSet:
    """Read the labels as the run did, except that other data may come in another format."""
    flags = training_data.stored_options(options)
    chosen = training_data.read_options(run.model_copy(update=flags), task == "keypoint")
    if run.format and "format" not in flags:
        with suppress(InputError):
            return training_data.read_and_warn(path, chosen)
        chosen = replace(chosen, format=None)
    return training_data.read_and_warn(path, chosen)


def _match_classes(names: Sequence[str], truth: Split, path: str | os.PathLike[str]) -> dict[int, int]:
    """The data set's label for each of the model's that it knows."""
    if tuple(names) == truth.classes:
        return {label: label for label in range(1, len(names) + 1)}
    by_name = {name: label for label, name in enumerate(truth.classes, 1)}
    labels = {label: by_name[name] for label, name in enumerate(names, 1) if name in by_name}
    if not labels:
        raise InputError(
            f"The model's classes {list(names[:10])} and those of {path}, {list(truth.classes[:10])}, "
            "have no name in common. Rename the classes in the labels, or use other data."
        )
    if unknown := [name for name in truth.classes if name not in names]:
        logger.warning("The model has no class named %s, so these count as missed.", ", ".join(map(repr, unknown)))
    return labels


def _match_keypoints(own: KeypointSchema, truth: Split, path: str | os.PathLike[str]) -> list[int]:
    """The model's index of each of the data set's keypoints: by name where the names agree, else in order."""
    names, count = truth.keypoints.names if truth.keypoints else (), len(own.names)
    if count != len(names):
        raise InputError(f"The model has {count} keypoints and {path} has {len(names)}. Use matching labels.")
    if set(own.names) == set(names) and len(set(names)) == count:
        return [own.names.index(name) for name in names]
    return list(range(count))


def _translate(detection: Detection, label: int, points: list[int]) -> Detection:
    keypoints = None if detection.keypoints is None else detection.keypoints[points]
    return replace(detection, label=label, keypoints=keypoints)
