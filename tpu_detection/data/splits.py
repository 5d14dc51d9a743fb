"""Which images are trained on, and which are held out."""

import hashlib
from dataclasses import replace

from tpu_detection.core.records import Record, Split
from tpu_detection.data.dataset import DataSet
from tpu_detection.errors import InputError


def train_val(
    dataset: DataSet, *, val_every: int | None = None, val_fraction: float = 0.2, seed: int = 0
) -> tuple[Split, Split]:
    """The data set's own training and validation splits, with the test split standing in for the latter.

    Where it has no such pair, its images are sorted by file name, and those held out are every
    `val_every`-th from the first, or else a seeded `val_fraction`.
    """
    splits = dataset.splits
    labelled = [name for name, split in splits.items() if any(r.annotations for r in split.records)]
    if len(labelled) > 1:
        return splits[labelled[0]], splits[labelled[1]]
    pool = splits[labelled[0]]
    records = sorted(pool.records, key=lambda record: (record.path.name, str(record.image_id)))
    if len(records) < 2:
        raise InputError(f"{dataset.path} has one image. Training needs another to validate on: add images.")
    if val_every is None:
        held_out = _seeded(records, val_fraction, seed)
    elif val_every < 2:
        raise InputError(f"val_every is {val_every}, which leaves nothing to train on. Use 2 or more.")
    else:
        held_out = set(range(0, len(records), val_every))
    train = tuple(record for index, record in enumerate(records) if index not in held_out)
    if not any(record.annotations for record in train):
        raise InputError(f"Every labelled image of {dataset.path} was held out for validation. Label more images.")
    return replace(pool, records=train), replace(pool, records=tuple(records[index] for index in sorted(held_out)))


def _seeded(records: list[Record], fraction: float, seed: int) -> set[int]:
    """Ranks by a hash of the name, so that the choice survives another format, machine or added image."""
    if not 0 < fraction < 1:
        raise InputError(f"val_fraction is {fraction}. It must lie between 0 and 1.")

    def rank(index: int) -> bytes:
        return hashlib.sha256(f"{seed}/{records[index].path.stem}".encode(errors="replace")).digest()

    def share(indices: list[int], at_least: int) -> list[int]:
        count = min(max(round(fraction * len(indices)), at_least), len(indices) - 1)
        return sorted(indices, key=rank)[:count]

    # Apart, so that both sides have objects even where most images are background.
    labelled = [index for index, record in enumerate(records) if record.annotations]
    background = [index for index, record in enumerate(records) if not record.annotations]
    return {*share(labelled, 1), *share(background, 0)} or {background[0]}
