"""Which images of a data set a model is scored on."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from tpu_detection.core.records import Split
from tpu_detection.data.dataset import DataSet
from tpu_detection.data.identity.copies import alike_groups
from tpu_detection.data.identity.history import History
from tpu_detection.data.splitting.holding_out import shared_in_groups
from tpu_detection.data.splitting.splits import labelled_splits
from tpu_detection.errors import InputError

logger = logging.getLogger(__name__)


def scored_images(datasets: Sequence[DataSet], name: str | None, history: History) -> list[Split]:
    """Return each set's split of that name, or by default the images that the model was not trained on."""
    if name is not None:
        return [_named_split(dataset, name, history) for dataset in datasets]
    parts = [_unseen(dataset, history) for dataset in datasets]
    if not any(part.records for part in parts):
        raise InputError(
            f"The model was trained on every image to score in {datasets[0].path}{_how_known(history)}. Give other "
            f"images. {_way_out(datasets[0])}"
        )
    return parts


def _named_split(dataset: DataSet, name: str, history: History) -> Split:
    if name not in dataset.splits:
        raise InputError(f"{dataset.path} has no split {name!r}. Use one of: {', '.join(dataset.splits)}.")
    split = dataset.splits[name]
    if seen := sum(history.side(record) == "trained" for record in split.records):
        logger.warning(
            f"The model was trained on {seen} of the {len(split.records)} images in the split {name!r} of "
            f"{dataset.path}{_how_known(history)}, so this score does not tell how it does on new images."
        )
    return split


def _unseen(dataset: DataSet, history: History) -> Split:
    """Return the images that were not trained on, from the set's validation split or else from all of it."""
    first, split = labelled_splits(dataset)[0], default_split(dataset)
    sides = [history.side(record) for record in split.records]
    if "trained" not in sides:
        return split
    if split is first:  # Images that were added since may be copies or further frames of trained ones.
        sides = shared_in_groups(sides, alike_groups(split.records))
    unseen = [record for record, side in zip(split.records, sides, strict=True) if side != "trained"]
    if not unseen and split is not first:  # A run that could not use the validation split held images out of the first.
        split, unseen = first, [record for record in first.records if history.side(record) == "held out"]
    if unseen:
        logger.info(
            f"Leaving out {sides.count('trained')} images of {dataset.path} that the model was trained on"
            f"{_how_known(history)}. {_way_out(dataset)}"
        )
    return replace(split, records=tuple(unseen))


def default_split(dataset: DataSet) -> Split:
    return labelled_splits(dataset)[:2][-1]


def _how_known(history: History) -> str:
    return ", to judge by their names" if history.name_lengths else ""


def _way_out(dataset: DataSet) -> str:
    name = next(name for name, split in dataset.splits.items() if split is default_split(dataset))
    return f"`--split {name}` also scores the images that it was trained on."
