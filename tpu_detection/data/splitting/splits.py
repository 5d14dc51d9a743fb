"""Which images are trained on, and which are held out."""

import logging
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from tpu_detection.core.records import Record, Split
from tpu_detection.data.dataset import DataSet
from tpu_detection.data.identity.copies import copy_finder
from tpu_detection.data.identity.history import History
from tpu_detection.data.splitting.holding_out import SplitRule, hold_out
from tpu_detection.errors import InputError

logger = logging.getLogger(__name__)

_NO_HISTORY = History()


def train_val(
    datasets: Sequence[DataSet], rule: SplitRule, history: History = _NO_HISTORY
) -> list[tuple[Split, Split]]:
    """Return each set's training and validation images. No image is on both sides, even through another set.

    history: that of the initial weights. What they were trained on is never validated on. What was held out from
        them stays out of training, unless nothing else is left.
    """
    pairs = _divided(datasets, rule, history)
    if history.held_out and not any(_has_objects(train) for train, _ in pairs):
        pairs = _divided(datasets, rule, history.without_held_out())
    names = " and ".join(str(dataset.path) for dataset in datasets)
    if not any(val.records for _, val in pairs):
        records = [record for train, _ in pairs for record in train.records]
        if any(history.side(record) == "trained" for record in records):
            raise InputError(
                f"The initial weights were trained on every image of {names}, or on a copy of it, so none is left to "
                "validate on. Add new images, or those that the earlier run held out."
            )
        copies = f", in {len(records)} copies" if len(records) > 1 else ""
        raise InputError(f"{names} has one image{copies}. Training needs another to validate on: add images.")
    if not any(_has_objects(train) for train, _ in pairs):
        raise InputError(f"Every labelled image of {names} was held out for validation. Label more images.")
    return pairs


def labelled_splits(dataset: DataSet) -> list[Split]:
    """Return the splits that have objects, in the order train, val, test."""
    return [split for split in dataset.splits.values() if _has_objects(split)]


def _divided(datasets: Sequence[DataSet], rule: SplitRule, history: History) -> list[tuple[Split, Split]]:
    pairs: list[tuple[Split, Split]] = []
    sizes = [len(labelled_splits(dataset)[0].records) for dataset in datasets]
    for dataset, size in zip(datasets, sizes, strict=True):
        earlier = () if rule.ignores_copies else pairs
        own_rule = replace(rule, limit=rule.limit and max(rule.limit * size // sum(sizes), 1))
        pairs.append(_own_pair(dataset, rule, history) or _automatic_pair(dataset, own_rule, history, earlier))
    if rule.ignores_copies or len(pairs) == 1:
        return pairs
    # Roboflow's names say nothing across sets: any two may have a 1.jpg.
    scored = [History().extended(held_out=val.records) for _, val in pairs]
    for place, ((train, val), dataset) in enumerate(zip(pairs, datasets, strict=True)):
        others = reduce(operator.or_, scored[:place] + scored[place + 1 :])
        cause = "are held out in another of the data sets"
        pairs[place] = _without(train, others.side, "training", dataset, cause), val
    return pairs


def _own_pair(dataset: DataSet, rule: SplitRule, history: History) -> tuple[Split, Split] | None:
    """Return the set's own training and validation (or else test) splits, or None if it has no usable pair."""
    train, *others = labelled_splits(dataset)
    if not others or rule.ignores_copies:
        return (train, others[0]) if others else None
    held_out = [record for split in others for record in split.records]
    is_held_out = copy_finder(held_out)
    if all(is_held_out(record) for record in train.records if record.annotations):
        logger.warning("%s validates on all its training images, so some of those are held out instead.", dataset.path)
        return None
    cause = "were trained on by the initial weights"
    val = _without(others[0], lambda record: history.side(record) == "trained", "validation", dataset, cause)
    if not _has_objects(val):
        return None
    if history.trained:
        is_held_out = copy_finder([record for record in held_out if history.side(record) != "trained"])
    cause = "are also in its validation or test split, or are copies of images there"
    train = _without(train, is_held_out, "training", dataset, cause)
    cause = "were held out from the initial weights"
    return _without(train, lambda record: history.side(record) == "held out", "training", dataset, cause), val


def _automatic_pair(
    dataset: DataSet, rule: SplitRule, history: History, earlier: Sequence[tuple[Split, Split]]
) -> tuple[Split, Split]:
    """Split a set by the rule. An image that is like one in the `earlier` sets' splits goes to that image's side."""
    for train_part, val_part in earlier:
        history = history.extended(train_part.records, val_part.records)
    neighbours = [record for pair in earlier for split in pair for record in split.records]
    pool = labelled_splits(dataset)[0]
    records = sorted(pool.records, key=lambda record: (record.path.name, str(record.image_id)))
    held_out = hold_out(records, rule, history, neighbours)
    train = tuple(record for index, record in enumerate(records) if index not in held_out)
    return replace(pool, records=train), replace(pool, records=tuple(records[index] for index in sorted(held_out)))


def _without(split: Split, is_unfit: Callable[[Record], object], use: str, dataset: DataSet, cause: str) -> Split:
    kept: list[Record] = []
    unfit: list[Record] = []
    for record in split.records:
        (unfit if is_unfit(record) else kept).append(record)
    if unfit:
        logger.info(
            "%d %s images of %s, such as %s, %s. They are left out of %s.",
            *(len(unfit), use, dataset.path, unfit[0].path.name, cause, use),
        )
    return replace(split, records=tuple(kept))


def _has_objects(split: Split) -> bool:
    return any(record.annotations for record in split.records)
