"""Checks of a data set as a whole: faults that no single record shows."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from tpu_detection.core.class_names import PARENT, plain_spelling, shared_name
from tpu_detection.core.records import Annotation, Split
from tpu_detection.data.identity.copies import copy_finder
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.reading.keypoints import unpaired
from tpu_detection.data.reading.problems import Fault, Problems, show
from tpu_detection.wording import counted

CROWD_SHARE = 0.1
"""COCO has about 1% of crowds. Many more suggest a tool that marks every mask as one."""
_MOST_CROWDS = 1 / 3
"""This limit is above the share of difficult objects in VOC."""
_CROWDS = "marked as crowds (iscrowd, or difficult), which are neither learnt nor scored"
_IF_SINGLE = "Some tools mark every brush mask so. If they are single objects, pass --crowds-as-objects"


def annotations_of(splits: Iterable[Split]) -> Iterator[Annotation]:
    return (item for split in splits for record in split.records for item in record.annotations)


def all_have_masks(splits: Iterable[Split]) -> bool:
    return {item.segmentation is not None for item in annotations_of(splits) if not item.crowd} == {True}


def review(splits: dict[str, Split], path: Path, options: ReadOptions, problems: Problems) -> None:
    objects = list(annotations_of(splits.values()))
    if not objects:
        if not problems.fatal:
            problems.error(Fault("The data set has no usable objects", "Check that the export has the labels"), path)
        return
    _review_names(next(iter(splits.values())).classes, path, problems)
    _review_folders(splits, problems)
    if all(item.crowd for item in objects):
        problems.error(Fault(f"All objects are {_CROWDS}", _IF_SINGLE, counted(len(objects), "object")), path)
    else:
        for name, split in splits.items():
            _review_crowds(list(annotations_of([split])), path, name, problems)
    _review_masks(splits, path, problems)
    _review_keypoints(next(iter(splits.values())), path, options, problems)
    if len(splits) == 2 and "test" in splits:
        cause = "There is no pair of train and val splits, so a labelled test split is validated on"
        problems.warn(Fault(cause, "To keep it unseen, add the missing split"), path)
    if "train" in splits:
        _review_held_out(splits, path, problems)


def _review_names(classes: tuple[str, ...], path: Path, problems: Problems) -> None:
    spellings: dict[str, str] = {}
    for name in classes:
        if (first := spellings.setdefault(plain_spelling(name), name)) != name:
            cause = "Two classes differ only in case or spacing, and were kept apart"
            problems.warn(Fault(cause, "If they are one, spell them alike"), path, f"{show(first)} and {show(name)}")
        if (shared := shared_name(name)) in classes and name not in (shared, shared + PARENT):
            cause = "Categories have one name, and a split that lists only one of them does not say which"
            problems.error(Fault(cause, "Give each its own name"), path, show(shared))
        elif shared != name:
            remedy = "If they are one class, join them with --classes 'NAME,*'"
            problems.warn(Fault("Categories with one name were kept apart", remedy), path, show(name))


def _review_folders(splits: dict[str, Split], problems: Problems) -> None:
    """Report folders without objects. A whole split without objects gets a message of its own."""
    for split in splits.values():
        images = Counter(record.path.parent for record in split.records)
        labelled = {record.path.parent for record in split.records if record.annotations}
        for folder in sorted(images.keys() - labelled) if labelled else ():
            remedy = "If they show objects, their labels were not found: check those"
            problems.warn(Fault("A whole folder is background", remedy, counted(images[folder], "image")), folder)


def _review_crowds(objects: list[Annotation], path: Path, split: str, problems: Problems) -> None:
    crowds = sum(item.crowd for item in objects)
    if crowds > CROWD_SHARE * len(objects):
        report = problems.lose if crowds >= max(3, _MOST_CROWDS * len(objects)) else problems.warn
        report(Fault(f"Many objects are {_CROWDS}", _IF_SINGLE, f"{crowds:,} of {len(objects):,}"), path, split)


def _review_masks(splits: dict[str, Split], path: Path, problems: Problems) -> None:
    if all(item.crowd or item.segmentation is None for item in annotations_of(splits.values())):
        return
    cause = "Some objects have a mask and others only a box, so only boxes can be learnt"
    remedy = "Outline the others, or fill their boxes with --boxes-as-masks"
    for split in splits.values():
        for record in split.records:
            if count := sum(item.segmentation is None and not item.crowd for item in record.annotations):
                problems.warn(Fault(cause, remedy, f"{count} without a mask"), record.path)


def _review_keypoints(split: Split, path: Path, options: ReadOptions, problems: Problems) -> None:
    if split.keypoints is None:
        if options.keypoints and not problems.fatal:
            fault = Fault("Keypoints were asked for, and none is labelled", "Export them, or train another task")
            problems.error(fault, path)
    elif split.keypoints.flip_order is None and (alone := unpaired(split.keypoints.names)):
        cause = "A keypoint's other side is labelled in no image, so flips are off"
        problems.warn(Fault(cause, "To allow flips, label it at least once", show(alone)), path)
    elif split.keypoints.flip_order is None:
        remedy = "To allow flips, name them left_* and right_*, or give flip_idx"
        problems.warn(Fault("The keypoints have no known mirror pairs, so flips are off", remedy), path)


def _review_held_out(splits: dict[str, Split], path: Path, problems: Problems) -> None:
    train = splits["train"]
    learnt = Counter(item.label for item in annotations_of([train]) if not item.crowd)
    if not learnt and not problems.fatal:
        problems.error(Fault("The training split has no usable objects", "Check that it has its labels"), path)
    is_trained_on = copy_finder(train.records)
    for name in [name for name in splits if name != "train"]:
        labels = {item.label for item in annotations_of([splits[name]])}
        if not labels:
            fault = Fault("A split has no objects, and is not scored on", "Check that it has its labels")
            problems.warn(fault, path, name)
        for label in sorted(labels - learnt.keys()) if learnt else ():
            fault = Fault("A class has no training objects", "Check its spelling, or label some")
            problems.warn(fault, path, f"{show(train.classes[label - 1])} in {name}")
        for record in splits[name].records:
            if labels and is_trained_on(record):
                fault = Fault("A held-out image has a copy in the training split", "`train` leaves that copy out")
                problems.warn(fault, record.path, name)
