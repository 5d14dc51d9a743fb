"""Find the images and classes on which several models can be compared. Each has read the data as its run did."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tpu_detection.core.class_names import match_names
from tpu_detection.core.records import Record, Split
from tpu_detection.core.specs import Task
from tpu_detection.data.classes.choice import renamed
from tpu_detection.data.reading.problems import show
from tpu_detection.errors import InputError
from tpu_detection.evaluation.outcome import Outcome, relabelled


def on_common_images(truths: Mapping[str, Split]) -> tuple[dict[str, Split], int]:
    """Keep the images that all splits have, in one order. Also return how many others there were."""
    keyed = {name: _by_file(truth.records) for name, truth in truths.items()}
    everything = dict.fromkeys(key for own in keyed.values() for key in own)
    if not (common := [key for key in everything if all(key in own for own in keyed.values())]):
        sizes = ", ".join(f"{name} has {len(own):,}" for name, own in keyed.items())
        raise InputError(
            f"The models have no image to score in common ({sizes}), as when each was trained on those that another "
            "held out. Give --data with images that none was trained on, or name a --split to score it regardless."
        )
    kept = {name: replace(truths[name], records=tuple(own[key] for key in common)) for name, own in keyed.items()}
    return kept, len(everything) - len(common)


def common_classes(truths: Mapping[str, Split]) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Map each model's names of the classes that all are scored on to the first model's names. Also list the others."""
    first = next(iter(truths.values())).classes
    matched = {name: match_names(first, truth.classes, synonyms=True) for name, truth in truths.items()}
    if not (shared := [each for each in first if all(each in own for own in matched.values())]):
        lists = ", and ".join(f"{name} on {show(list(truth.classes))}" for name, truth in truths.items())
        raise InputError(
            f"The runs keep or rename the classes so differently that none is common to all. They are scored: {lists}. "
            "Give all the same classes with --classes OLD=NEW."
        )
    names = {name: {own[each]: each for each in shared} for name, own in matched.items()}
    others = (each for name, truth in truths.items() for each in truth.classes if each not in names[name])
    return names, list(dict.fromkeys(others))


def with_names(truth: Split, names: dict[str, str]) -> Split:
    """Keep and rename classes as one of the mappings from `common_classes` says."""
    return renamed(truth, names, tuple(names.values()))


def narrowed(outcome: Outcome, truth: Split, names: dict[str, str]) -> Outcome:
    """Return the outcome on `truth`, which has some of its images, and on the classes in `names`."""
    labels = {truth.classes.index(name) + 1: label for label, name in enumerate(names, 1)}
    detections = {key: outcome.detections.get(key, ()) for key in (record.image_id for record in truth.records)}
    if tuple(names) != truth.classes:
        detections = {key: relabelled(found, labels) for key, found in detections.items()}
    return replace(outcome, truth=with_names(truth, names), detections=detections)


def check_same_labels(truths: Mapping[str, Split], tasks: Mapping[str, Sequence[Task]]) -> None:
    """Refuse splits of the same images and classes whose objects differ, since their scores would mean two things."""

    def objects(record: Record, with_masks: bool) -> list[tuple]:
        return sorted((a.label, a.box, a.crowd, with_masks and bool(a.segmentation)) for a in record.annotations)

    first, *others = truths
    for name in others:
        masks = "mask" in tasks[first] and "mask" in tasks[name]
        for ours, theirs in zip(truths[first].records, truths[name].records, strict=True):
            if objects(ours, masks) != objects(theirs, masks):
                raise InputError(
                    f"{first} and {name} read the labels of {ours.path} differently, since each reads them as its run "
                    "did. Give the flag that one was trained with, such as --classes, --format, --crowds-as-objects "
                    "or --boxes-as-masks, so that it applies to all."
                )


def _by_file(records: Sequence[Record]) -> dict[tuple[Path, int], Record]:
    """Index images by file, since ids depend on the format. Labels may list a file twice, so its uses are numbered."""
    uses, keyed = Counter[Path](), {}
    for record in records:
        uses[record.path] += 1
        keyed[record.path, uses[record.path]] = record
    return keyed
