"""Remember which images a run trained on, and find its validation images again."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tpu_detection.core.records import Record, Split
from tpu_detection.core.storage import Location
from tpu_detection.data.dataset import DataSet
from tpu_detection.errors import InputError

logger = logging.getLogger(__name__)

SPLIT_FILE = "split.json"


@dataclass(frozen=True)
class SavedSplit:
    """Paths below the images' common folder, which stay the same when the data set moves."""

    train: Sequence[str]
    val: Sequence[str]
    # The rest stays out of the repr, which is part of a run's digest.
    sets: Sequence["SavedSplit"] = field(default=(), repr=False, compare=False)
    """Of merged data sets, each one's own. Their names then stand above behind its place, as in 1/a.jpg."""
    labels: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    """By name: an image's height, its width and a digest of its labels."""
    skipped: int = field(default=0, repr=False, compare=False)
    """How many bad images were left out."""

    @classmethod
    def of(cls, train: Split, val: Split) -> "SavedSplit":
        names = _names(train.records + val.records)
        return cls(names[: len(train.records)], names[len(train.records) :])

    @classmethod
    def of_sets(cls, sets: Sequence["SavedSplit"]) -> "SavedSplit":
        if len(sets) == 1:
            return sets[0]
        train = [f"{place}/{name}" for place, own in enumerate(sets, 1) for name in own.train]
        return cls(train, [f"{place}/{name}" for place, own in enumerate(sets, 1) for name in own.val], sets)

    @classmethod
    def read(cls, folder: Location) -> "SavedSplit":
        try:
            return cls._parse(json.loads((folder / SPLIT_FILE).read()))
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(
                f"{folder / SPLIT_FILE} is missing or damaged ({error}). Copy it again, or name a --split."
            ) from error

    @classmethod
    def _parse(cls, content: dict[str, Any]) -> "SavedSplit":
        train, val = ([str(name) for name in content[key]] for key in ("train", "val"))
        sets = [cls._parse(each) for each in content.get("sets", ())]
        return cls(train, val, sets, dict(content.get("labels", {})), int(content.get("skipped", 0)))

    def to_json(self) -> str:
        sets = [{"train": each.train, "val": each.val} for each in self.sets]
        optional = {"sets": sets, "labels": self.labels, "skipped": self.skipped}
        content = {"version": 1, "train": self.train, "val": self.val}
        return json.dumps(content | {key: value for key, value in optional.items() if value}, indent=1)

    def part_for(self, dataset: DataSet, place: int = 0) -> "SavedSplit":
        """Of merged sets, the one whose names are most like this one's. place: its own among those now given."""
        if not self.sets:
            return self
        names = set(_names(next(iter(dataset.splits.values())).records))

        def likeness(index: int) -> tuple[float, bool]:
            own = {*self.sets[index].train, *self.sets[index].val}
            return len(names & own) / len(names | own), index == place

        return self.sets[max(range(len(self.sets)), key=likeness)]


def named_split(dataset: DataSet, name: str) -> Split:
    if name not in dataset.splits:
        raise InputError(f"{dataset.path} has no split {name!r}. Use one of: {', '.join(dataset.splits)}.")
    return dataset.splits[name]


def validation_split(dataset: DataSet, saved: SavedSplit | None) -> Split:
    """The data set's own validation split, else what the run held out, else all that it never saw."""
    labelled = [split for split in dataset.splits.values() if any(r.annotations for r in split.records)]
    if len(labelled) > 1 or saved is None:
        return labelled[:2][-1]
    pool = labelled[0]
    named = list(zip(_names(pool.records), pool.records, strict=True))
    held_out, trained = set(saved.val), set(saved.train)
    if held_out and held_out <= {name for name, _ in named}:
        whole = next(iter(dataset.splits))
        logger.info("Scoring the images that the run held out of %s. `--split %s` scores all.", dataset.path, whole)
        return replace(pool, records=tuple(record for name, record in named if name in held_out))
    unseen = tuple(record for name, record in named if name not in trained)
    way_out = f"`--split {next(iter(dataset.splits))}` scores them all the same."
    if not unseen:
        raise InputError(f"By their names, the run trained on every image in {dataset.path}. {way_out}")
    if len(unseen) < len(named):
        logger.warning("Leaving out %d images named as in training. %s", len(named) - len(unseen), way_out)
    return replace(pool, records=unseen)


def training_records(dataset: DataSet, saved: SavedSplit) -> list[Record]:
    """The data set's first split, without what the run held out of it, unless that leaves nothing."""
    records, held_out = next(iter(dataset.splits.values())).records, set(saved.part_for(dataset).val)
    rest = [record for name, record in zip(_names(records), records, strict=True) if name not in held_out]
    return rest or list(records)


def _names(records: Sequence[Record]) -> list[str]:
    paths = [os.path.abspath(record.path) for record in records]
    root = os.path.commonpath({os.path.dirname(path) for path in paths})
    return [path[len(root) :].lstrip(os.sep).replace(os.sep, "/") for path in paths]
