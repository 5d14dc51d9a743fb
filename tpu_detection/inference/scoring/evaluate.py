"""Score a model or a results file on labelled images."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from tpu_detection.core.class_names import matching_labels
from tpu_detection.core.thresholds import DEFAULT_THRESHOLD, Thresholds
from tpu_detection.data.classes.choice import new_names
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.reading.merging import Place
from tpu_detection.errors import InputError
from tpu_detection.evaluation.assessment import Evaluation, Source, assess
from tpu_detection.evaluation.label_errors.review import DEFAULT_PICTURES, review_labels
from tpu_detection.evaluation.metrics import score
from tpu_detection.evaluation.report import Report
from tpu_detection.inference.scoring.evaluation_files import (
    check_outputs,
    describe_origin,
    run_of_results,
    write_list_beside,
)
from tpu_detection.inference.scoring.results_outcome import plan_results
from tpu_detection.inference.threshold_choice import (
    ScoreThreshold,
    for_classes,
    given_thresholds,
    read_thresholds,
    stored_thresholds,
    write_thresholds,
)
from tpu_detection.runs.run_folder import METRICS
from tpu_detection.storage.location import Location

if TYPE_CHECKING:
    from tpu_detection.inference.ready_detector import ReadyDetector

logger = logging.getLogger(__name__)

_MODEL_FILES = ("checkpoint.json", "export.json", "config.json")
"""A user may give one of these in place of a model's folder."""


def evaluate(
    model: nn.Module | str | os.PathLike[str],
    data: Place | Sequence[Place],
    *,
    classes: Sequence[str] | None = None,
    split: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    max_detections: int | None = None,
    score_threshold: ScoreThreshold | None = None,
    target_precision: float | None = None,
    report: str | os.PathLike[str] | None = None,
    label_pictures: int | None = None,
    save_results: str | os.PathLike[str] | None = None,
    save_thresholds: str | os.PathLike[str] | None = None,
    options: ReadOptions | None = None,
    tile: int | None = None,
    pixel_range: Sequence[float] | None = None,
    is_results: bool | None = None,
) -> Evaluation:
    """Score a model on one or more data sets. Classes are matched by name.

    The result is a dict of COCO's metrics, from 0 to 100. Its attribute `classes` has each class's AP, precision and
    recall, and `thresholds` has the score thresholds that these images suggest, which `predict` takes.

    model: a run folder, an export, a results file, or a model, which is moved to the device. One that has not been
        through `train` or `load` needs `classes`, the names of labels 1, 2 and so on.
    split: by default the validation split, or else all images, without those that the model was trained on.
    max_detections: how many of a class count in an image. By default COCO's 100, or more if the labels need it.
    score_threshold: where precision and recall are counted, as for `predict`. By default at the model's stored
        thresholds, or else at 0.5. AP does not depend on it.
    target_precision: suggest the lowest thresholds that reach this precision, such as 0.9, instead of those with the
        best F1, and count precision and recall at them.
    report, save_results, save_thresholds: files for the HTML report, the detections and the suggested thresholds.
    label_pictures: how many of the likely label errors the report shows, by default 500. A CSV beside it has them all.
    tile: the side of the overlapping tiles to detect in. By default that of training, or one that keeps its
        scale where the objects would vanish; 0 takes each image whole.
    pixel_range: the values of black and white in images of over 8 bits. By default those of training.
    is_results: whether `model` is a results file. By default it is if its name ends in .json.
    """
    _check_target(target_precision, score_threshold)
    _check_pictures(label_pictures, report is not None)
    given = None if score_threshold is None else given_thresholds(score_threshold)
    report_file, thresholds_file = check_outputs(report, save_thresholds, save_results)
    options = options or ReadOptions()
    if results := results_file(model, is_results):
        _refuse_for_results(save_results=save_results, tile=tile, pixel_range=pixel_range)
        plan = plan_results(results, data, split=split, options=options)
    else:
        from tpu_detection.inference.scoring.model_outcome import plan_model  # A results file needs no device's code.

        plan = plan_model(
            model,
            data,
            classes=classes,
            split=split,
            device=device,
            precision=precision,
            max_detections=max_detections,
            save_results=save_results,
            options=options,
            tile=tile,
            pixel_range=pixel_range,
        )
    detector = plan.detector
    names = _names_in_data(detector, plan.truth.classes, options)
    chosen: Thresholds | None = None
    source: Source = "target"
    if target_precision is None:
        is_auto = score_threshold is not None
        chosen, source = (given, "given") if given else _own_thresholds(detector, results, names, is_auto)
        chosen = _for_data(chosen, names, detector)

    outcome = plan.finish(plan.truth)
    scores = score(outcome.truth, outcome.detections, outcome.tasks, max_detections)
    floor = detector.floor if detector else None
    evaluation = assess(outcome, scores, floor=floor, chosen=chosen, source=source, target_precision=target_precision)
    if suggested := evaluation.thresholds:
        evaluation.thresholds = replace(suggested, classes={own: suggested.of(name) for own, name in names.items()})
    if detector and not detector.hosts.is_first:
        return evaluation
    if report_file:
        review = review_labels(split or "", outcome, DEFAULT_PICTURES if label_pictures is None else label_pictures)
        origin, listed = describe_origin(detector, results, split), write_list_beside(report_file, review)
        Report(outcome, scores, evaluation).write(report_file, origin, [review], listed)
        logger.info("Wrote %s.", report_file)
    if thresholds_file:
        if evaluation.thresholds is None:
            raise InputError(f"No detection is correct, so there is no threshold to write to {thresholds_file}.")
        write_thresholds(thresholds_file, evaluation.thresholds)
        logger.info("Wrote %s. Give it to `predict` as --score-threshold.", thresholds_file)
    return evaluation


def _check_pictures(count: int | None, has_report: bool) -> None:
    if count is not None and not (isinstance(count, int) and count >= 0):
        raise InputError(f"--label-pictures is {count!r}. Give a whole number, of 0 or more.")
    if count is not None and not has_report:
        raise InputError("--label-pictures sets what the report shows. Give --report too.")


def _check_target(target_precision: float | None, score_threshold: ScoreThreshold | None) -> None:
    if target_precision is None:
        return
    if score_threshold is not None:
        raise InputError("--target-precision and --score-threshold both choose the thresholds. Give one of them.")
    if not 0 < target_precision <= 1:
        raise InputError(f"The target precision is {target_precision}. Give a number above 0 and up to 1, such as 0.9.")


def results_file(model: object, is_results: bool | None) -> Path | None:
    """Return the path of the results file that `model` names, or None if it names a model."""
    if not isinstance(model, str | os.PathLike):
        return None
    place = Location.of(model)
    if is_results is None:
        is_folder = not place.is_remote and place.path.is_dir()
        is_results = place.name.lower().endswith(".json") and place.name not in _MODEL_FILES and not is_folder
    if is_results and place.is_remote:
        raise InputError(f"{place} is a URL. Download the results file, or give its run.")
    return place.path if is_results else None


def _refuse_for_results(**arguments: object) -> None:
    if given := [name.replace("_", "-") for name, value in arguments.items() if value]:
        raise InputError(f"--{given[0]} applies only when a model detects. Leave it out with a results file.")


def _names_in_data(detector: "ReadyDetector | None", classes: Sequence[str], options: ReadOptions) -> dict[str, str]:
    """Map the model's name for each class that is scored to the data's. Thresholds go by the model's names."""
    if detector is None:
        return {name: name for name in classes}
    renaming = new_names(options.classes or (), detector.classes)
    labels = matching_labels([renaming.get(name, name) for name in detector.classes], classes)
    return {detector.classes[own - 1]: classes[label - 1] for own, label in labels.items()}


def _own_thresholds(
    detector: "ReadyDetector | None", results: Path | None, names: Mapping[str, str], is_auto: bool
) -> tuple[Thresholds, Source]:
    """Return the stored thresholds, or else the default. Ones fitted to these images would flatter the model."""
    if results and (run := run_of_results(results)):
        with suppress(InputError):
            stored = read_thresholds(run / METRICS)
            return replace(stored, classes={name: stored.of(name) for name in names}), "stored"
    if is_auto or (detector and detector.thresholds):
        return stored_thresholds(detector), "stored"
    return Thresholds(max(DEFAULT_THRESHOLD, detector.floor if detector else 0)), "default"


def _for_data(thresholds: Thresholds, names: Mapping[str, str], detector: "ReadyDetector | None") -> Thresholds:
    """Key a model's thresholds by the data's names. Classes that the data merges share the overall threshold."""
    own = for_classes(thresholds, detector.classes if detector else list(names))
    values: dict[str, set[float]] = {}
    for name, theirs in names.items():
        values.setdefault(theirs, set()).add(own.of(name))
    classes = {name: min(each) if len(each) == 1 else own.overall for name, each in values.items()}
    floor = detector.floor if detector else 0
    if min(classes.values(), default=floor) < floor:
        logger.warning(
            "The model keeps only the detections that score above %g, so precision and recall are counted at no lower "
            "threshold. For that, load the model, lower its score_threshold, and evaluate it from Python.",
            floor,
        )
    return Thresholds(max(own.overall, floor), {name: max(value, floor) for name, value in classes.items()})
