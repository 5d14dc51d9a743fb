"""Which images are trained on, and which are held out."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tpu_detection.core.records import Record, Split
from tpu_detection.data.copies import copy_keys
from tpu_detection.data.dataset import DataSet
from tpu_detection.data.history import History
from tpu_detection.data.holding_out import SplitRule, hold_out
from tpu_detection.errors import InputError

logger = logging.getLogger(__name__)

_NO_HISTORY = History()


def train_val(
    datasets: Sequence[DataSet], rule: SplitRule, history: History = _NO_HISTORY
) -> list[tuple[Split, Split]]:
    """Each set's training and validation images. No image is on both sides, even through another of the sets.

    history: that of the first weights. What they were trained on is never validated on. What was held out from them
        stays out of training, unless nothing else is left.
    """
    pairs = _divided(datasets, rule, history)
    if history.held_out and not any(_has_objects(train) for train, _ in pairs):
        pairs = _divided(datasets, rule, history.without_held_out())
    names = " and ".join(str(dataset.path) for dataset in datasets)
    if not any(val.records for _, val in pairs):
        records = [record for train, _ in pairs for record in train.records]
        if any(history.side(record) == "trained" for record in records):
            raise InputError(
                f"The first weights were trained on every image of {names}, or on a copy of it, so none is left to "
                "validate on. Add new images, or those that the earlier run held out."
            )
        copies = f", in {len(records)} copies" if len(records) > 1 else ""
        raise InputError(f"{names} has one image{copies}. Training needs another to validate on: add images.")
    if not any(_has_objects(train) for train, _ in pairs):
        raise InputError(f"Every labelled image of {names} was held out for validation. Label more images.")
    return pairs


def labelled_splits(dataset: DataSet) -> list[Split]:
    """In the order train, val, test."""
    return [split for split in dataset.splits.values() if _has_objects(split)]


def _divided(datasets: Sequence[DataSet], rule: SplitRule, history: History) -> list[tuple[Split, Split]]:
    pairs: list[tuple[Split, Split]] = []
    for dataset in datasets:
        # An image that is also in an earlier set goes to the side that it has there.
        earlier = history
        for train, val in () if rule.ignores_copies else pairs:
            earlier = earlier.extended(train.records, val.records)
        pairs.append(_own_pair(dataset, rule, history) or _automatic_pair(dataset, rule, earlier))
    if rule.ignores_copies or len(pairs) == 1:
        return pairs
    held_out = {digest for _, val in pairs for record in val.records for digest in record.digests}
    cause = "are held out in another of the data sets"
    return [
        (_without(train, lambda record: not held_out.isdisjoint(record.digests), "training", dataset, cause), val)
        for (train, val), dataset in zip(pairs, datasets, strict=True)
    ]


def _own_pair(dataset: DataSet, rule: SplitRule, history: History) -> tuple[Split, Split] | None:
    """None if the set has no validation split, or one that cannot be used. The test split stands in for it."""
    train, *others = labelled_splits(dataset)
    if not others or rule.ignores_copies:
        return (train, others[0]) if others else None
    shared = _keys(record for split in others for record in split.records)
    if all(not shared.isdisjoint(copy_keys(record)) for record in train.records if record.annotations):
        logger.warning("%s validates on all its training images, so some of those are held out instead.", dataset.path)
        return None
    cause = "were trained on by the first weights"
    val = _without(others[0], lambda record: history.side(record) == "trained", "validation", dataset, cause)
    if not _has_objects(val):
        return None
    shared = _keys(record for split in others for record in split.records if history.side(record) != "trained")
    cause = "are also in its validation or test split, or are copies of images there"
    train = _without(train, lambda record: not shared.isdisjoint(copy_keys(record)), "training", dataset, cause)
    cause = "were held out from the first weights"
    return _without(train, lambda record: history.side(record) == "held out", "training", dataset, cause), val


def _automatic_pair(dataset: DataSet, rule: SplitRule, history: History) -> tuple[Split, Split]:
    pool = labelled_splits(dataset)[0]
    records = sorted(pool.records, key=lambda record: (record.path.name, str(record.image_id)))
    held_out = hold_out(records, rule, history) if len(records) > 1 or history.side(records[0]) else set()
    train = tuple(record for index, record in enumerate(records) if index not in held_out)
    return replace(pool, records=train), replace(pool, records=tuple(records[index] for index in sorted(held_out)))


def _without(split: Split, is_unfit: Callable[[Record], bool], use: str, dataset: DataSet, cause: str) -> Split:
    if unfit := [record for record in split.records if is_unfit(record)]:
        logger.info(
            "%d %s images of %s, such as %s, %s. They are left out of %s.",
            *(len(unfit), use, dataset.path, unfit[0].path.name, cause, use),
        )
        return replace(split, records=tuple(record for record in split.records if not is_unfit(record)))
    return split


def _keys(records: Iterable[Record]) -> set[str]:
    return {key for record in records for key in copy_keys(record)}


def _has_objects(split: Split) -> bool:
    return any(record.annotations for record in split.records)
