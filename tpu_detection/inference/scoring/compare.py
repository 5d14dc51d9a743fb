"""Score several models on the same images, and tell which of their differences are more than chance."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from tpu_detection.core.input_checks import check_class_names
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.reading.merging import Place
from tpu_detection.errors import InputError
from tpu_detection.evaluation.comparison.bootstrap import CONFIDENCE, RESAMPLES
from tpu_detection.evaluation.comparison.differences import changed_images, compare_scores
from tpu_detection.evaluation.comparison.page import COMPARISON_SIGNATURE, write_comparison
from tpu_detection.evaluation.metrics import require_objects
from tpu_detection.evaluation.outcome import Outcome
from tpu_detection.inference.scoring.common_ground import (
    check_same_labels,
    common_classes,
    narrowed,
    on_common_images,
    with_names,
)
from tpu_detection.inference.scoring.compared_models import differing, settings_in, short_names
from tpu_detection.inference.scoring.evaluate import results_file
from tpu_detection.inference.scoring.evaluation_files import check_output, run_of_results
from tpu_detection.inference.scoring.model_outcome import plan_model
from tpu_detection.inference.scoring.planned_outcome import PlannedOutcome, data_places
from tpu_detection.inference.scoring.results_outcome import plan_results
from tpu_detection.runs.saved_model import identify
from tpu_detection.storage.location import Location

logger = logging.getLogger(__name__)

Model = nn.Module | str | os.PathLike[str]


def compare(
    models: Sequence[Model] | Mapping[str, Model],
    data: Place | Sequence[Place],
    *,
    classes: Sequence[str] | None = None,
    split: str | None = None,
    report: str | os.PathLike[str] | None = None,
    device: str | None = None,
    precision: str | None = None,
    max_detections: int | None = None,
    options: ReadOptions | None = None,
) -> dict[str, Any]:
    """Compare models with the first of them, on the same images. Return what `compare --json` prints.

    Each difference in AP has a paired bootstrap interval. docs/comparison.md explains the result's keys.

    models: two or more runs, checkpoints, exports, results files or models. A dict gives them names.
    classes: the names of labels 1, 2 and so on, for the models in memory that have none.
    split: by default the validation split, or else all images, without those that any of the models was trained on.
    report: an HTML file to write the comparison to, with pictures of the images that changed most.
    device, precision: where and how the models detect. An export runs in its own runtime.
    max_detections: how many of a class count in an image. By default COCO's 100, or more if the labels need it.
    """
    sources = _named(models)
    check_class_names(classes)
    if max_detections is not None and max_detections < 1:
        raise InputError(f"max_detections is {max_detections}. It must be at least 1.")
    places = data_places(data)
    destination = check_output(report, "--report", COMPARISON_SIGNATURE)
    shared: dict[str, Any] = {"data": places, "split": split, "options": options or ReadOptions()}
    plans = {}
    for name, source in sources.items():
        logger.info("Opening %s.", name)
        with _naming(name):
            plans[name] = _plan(source, shared, classes, max_detections, {"device": device, "precision": precision})

    outcomes, left_out = _detect(plans)
    thresholds, changes = changed_images(outcomes)
    described = {
        name: {
            "source": str(source) if isinstance(source, Location) else None,
            "trained_on": sum(plans[name].history.side(each) == "trained" for each in outcomes[name].truth.records),
            "threshold": thresholds[name],
        }
        for name, source in sources.items()
    }
    result = {
        "models": described,
        "images": len(next(iter(outcomes.values())).truth.records),
        "left_out": left_out,
        "confidence": CONFIDENCE,
        "resamples": RESAMPLES,
        **compare_scores(outcomes, max_detections),
        "settings": differing({name: _settings(sources[name], plan) for name, plan in plans.items()}),
        "changed_images": {name: each.summary() for name, each in changes.items()},
    }
    if destination and all(plan.detector.hosts.is_first for plan in plans.values() if plan.detector):
        write_comparison(destination, result, outcomes, changes)
        logger.info("Wrote %s.", destination)
    return result


def _named(models: Sequence[Model] | Mapping[str, Model]) -> dict[str, nn.Module | Location]:
    kinds = (nn.Module, str, os.PathLike)
    given = list(models.values() if isinstance(models, Mapping) else () if isinstance(models, kinds) else models)
    if len(given) < 2:
        raise InputError("Give two or more models to compare. `evaluate` scores a single one.")
    if wrong := [each for each in given if not isinstance(each, kinds)]:
        raise InputError(f"One of the models is of type {type(wrong[0]).__name__}. Give a path or a torch model.")
    sources = [each if isinstance(each, nn.Module) else Location.of(each) for each in given]
    places = [each if isinstance(each, Location) else None for each in sources]
    return dict(zip(map(str, models) if isinstance(models, Mapping) else short_names(places), sources, strict=True))


@contextmanager
def _naming(model: str) -> Iterator[None]:
    """Add the model's name to an error, since messages about "the model" would not say which."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{model}: {error}") from error


def _plan(
    source: nn.Module | Location,
    shared: Mapping[str, Any],
    classes: Sequence[str] | None,
    max_detections: int | None,
    hardware: Mapping[str, Any],
) -> PlannedOutcome:
    """Open a model and read the data for it. That makes every check, and detects nothing yet."""
    arguments = {**shared, "max_detections": max_detections}
    if isinstance(source, nn.Module):
        names = None if getattr(source, "class_names", None) else classes
        return plan_model(source, classes=names, **arguments, **hardware)
    if results := results_file(source.text, None):
        return plan_results(results, **shared)
    return plan_model(source.text, **arguments, **({} if identify(source)[0] == "export" else hardware))


def _detect(plans: Mapping[str, PlannedOutcome]) -> tuple[dict[str, Outcome], dict[str, Any]]:
    """Return each model's outcome on the images and classes that all share, and what that leaves out."""
    truths, unshared = on_common_images({name: plan.truth for name, plan in plans.items()})
    names, other_classes = common_classes(truths)
    alike = {name: with_names(truth, names[name]) for name, truth in truths.items()}
    check_same_labels(alike, {name: plan.tasks for name, plan in plans.items()})
    require_objects(next(iter(alike.values())), "Name another --split, or give other --data.")
    outcomes = {}
    # Exports go first, since one refuses an image that has more objects than it has slots.
    for name, plan in sorted(plans.items(), key=lambda item: getattr(item[1].detector, "model", None) is not None):
        logger.info("Next is %s.", name)
        with _naming(name):
            outcomes[name] = plan.finish(truths[name])
    # An image that one model skipped as unreadable is left out for all.
    planned = len(next(iter(truths.values())).records)
    truths, _ = on_common_images({name: outcomes[name].truth for name in plans})
    left_out = {"images": unshared + planned - len(next(iter(truths.values())).records), "classes": other_classes}
    return {name: narrowed(outcomes[name], truths[name], names[name]) for name in plans}, left_out


def _settings(source: nn.Module | Location, plan: PlannedOutcome) -> dict[str, Any]:
    if detector := plan.detector:
        return detector.hosts.on_first(lambda: settings_in(detector.folder))
    return settings_in(run_of_results(source.path)) if isinstance(source, Location) else {}
