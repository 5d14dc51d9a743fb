"""Read several data sets as one, whose classes are matched by name."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tpu_detection.core.records import Split
from tpu_detection.data.classes.choice import all_classes, check_choice, renamed, spelt_alike, with_classes
from tpu_detection.data.dataset import DataSet, read_dataset
from tpu_detection.data.identity.history import History
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.reading.problems import show
from tpu_detection.data.splitting.scored_images import scored_images
from tpu_detection.errors import InputError

logger = logging.getLogger(__name__)

Place = str | os.PathLike[str]
_SHOWN_PROBLEMS = 10


def as_places(data: Any) -> list[str] | None:
    """Return `data` as a list of paths, or None if it is neither a path nor a list of them."""
    listed = data if isinstance(data, list | tuple) else [data]
    are_paths = listed and all(isinstance(each, str | os.PathLike) for each in listed)
    return [os.fspath(each) for each in listed] if are_paths else None


def read_and_warn(place: Place, options: ReadOptions, need_images: bool = True) -> DataSet:
    """Read a data set with all its classes, and log its warnings. `chosen_classes` applies `options.classes`."""
    dataset = read_dataset(os.fspath(place), options=options, need_images=need_images)
    for problem in dataset.problems[:_SHOWN_PROBLEMS]:
        logger.warning("%s", problem)
    if len(dataset.problems) > _SHOWN_PROBLEMS:
        logger.warning("`tpu-detection check-data` lists %d more.", len(dataset.problems) - _SHOWN_PROBLEMS)
    return dataset


def chosen_classes(
    datasets: Sequence[DataSet], choice: Sequence[str] | None, as_written: bool = False
) -> list[DataSet]:
    """Keep and rename classes as `choice` says. With `as_written`, two sets' spellings of a name stay two classes."""
    datasets = datasets if as_written else spelt_alike(datasets)
    check_choice(choice or (), datasets)
    return [with_classes(dataset, choice, all_classes(datasets)) for dataset in datasets]


def scored_split(datasets: Sequence[DataSet], name: str | None, history: History) -> Split:
    """Merge the splits of that name, or by default the images that the model was not trained on."""
    return merge(scored_images(datasets, name, history), datasets)


def merge(splits: Sequence[Split], datasets: Sequence[DataSet]) -> Split:
    """Join one split of each data set. If there are several, an image's id becomes "N/ID", for the Nth set."""
    if len(splits) == 1:
        return splits[0]
    schemas = {split.keypoints.names: split.keypoints for split in splits if split.keypoints}
    if len(schemas) > 1:
        paths = " and ".join(str(dataset.path) for dataset in datasets if dataset.has_keypoints)
        raise InputError(f"{paths} differ in their keypoints: {show(list(schemas))}. Name and order them alike.")
    classes = tuple(dict.fromkeys(name for split in splits for name in split.classes))
    records = tuple(
        replace(record, image_id=f"{place}/{record.image_id}")
        for place, split in enumerate(splits, 1)
        for record in renamed(split, dict(zip(classes, classes, strict=True)), classes).records
    )
    return Split(records, classes, tuple(range(1, len(classes) + 1)), next(iter(schemas.values()), None))


def review_together(datasets: Sequence[DataSet]) -> None:
    """Check for faults that show only when the data sets are put together."""
    if len(datasets) == 1:
        return
    images = [{record.path for split in each.splits.values() for record in split.records} for each in datasets]
    if twice := [path for path, count in Counter(path for own in images for path in own).items() if count > 1]:
        raise InputError(f"{min(twice)} and {len(twice) - 1} more images are in two of the data sets. Give each once.")
    if copies := sorted(_in_earlier_sets(datasets)):
        logger.warning(
            "%d images are in more than one of the data sets: %s. Each is used with the labels of each set, on one "
            "side of the split. If one set corrects another, give it in place of that one.",
            *(len(copies), show(copies)),
        )
    for dataset in datasets:
        if absent := sorted(set(all_classes(datasets)).difference(dataset.classes)):
            logger.warning(
                "%s has no class %s, so any such object in its images is learnt as background. If it has another name "
                "there, join them with --classes 'old=new,*'.",
                *(dataset.path, show(absent)),
            )
        if not dataset.has_masks and any(each.has_masks for each in datasets):
            logger.warning(
                "%s has objects without a mask, so only boxes can be learnt. --boxes-as-masks fills its boxes.",
                dataset.path,
            )


def _in_earlier_sets(datasets: Sequence[DataSet]) -> Iterator[str]:
    earlier: set[str] = set()
    for dataset in datasets:
        records = [record for split in dataset.splits.values() for record in split.records]
        yield from (record.path.name for record in records if not earlier.isdisjoint(record.digests))
        earlier.update(digest for record in records for digest in record.digests)
