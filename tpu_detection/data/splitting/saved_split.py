"""split.json: the images that a run trains and validates on, by name and by digest."""

import json
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

from tpu_detection.core.records import Record, Split
from tpu_detection.data.identity.history import History
from tpu_detection.errors import InputError
from tpu_detection.storage.location import Location

SPLIT_FILE = "split.json"
SPLIT_SIGNATURE = rb'\{\s*"version": \d+,\s*"train": \['


@dataclass(frozen=True)
class SavedSplit:
    """Names each image by its path below the images' common folder, which stays the same when the data set moves."""

    train: Sequence[str]
    val: Sequence[str]
    sets: Sequence["SavedSplit"] = ()
    """The split of each merged data set. `train` and `val` then prefix a name with its set's number, as in 1/a.jpg."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """Maps each image's name to its height, its width and a digest of its labels."""
    skipped: int = 0
    """How many bad images were left out."""
    digests: History | None = None
    """The digests of this run's images, and of those of every run that its weights have been through."""
    early_rules: bool = False
    """True if one of the first two releases began the run. They ignored copies, and took class names as written."""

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
    def read(cls, folder: Location, name: str = SPLIT_FILE) -> "SavedSplit":
        try:
            return cls._parse(json.loads((folder / name).read()))
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(
                f"{folder / name} is missing or damaged ({error}). Copy it again, or name a --split."
            ) from error

    @classmethod
    def _parse(cls, content: dict[str, Any]) -> "SavedSplit":
        train, val = ([str(name) for name in content[key]] for key in ("train", "val"))
        sets = [cls._parse(each) for each in content.get("sets", ())]
        labels, skipped = dict(content.get("labels", {})), int(content.get("skipped", 0))
        digests = History.from_dict(content["digests"]) if "digests" in content else None
        return cls(train, val, sets, labels, skipped, digests, bool(content.get("early_rules", digests is None)))

    def to_json(self) -> str:
        sets = [{"train": each.train, "val": each.val} for each in self.sets]
        optional = {"sets": sets, "labels": self.labels, "skipped": self.skipped}
        optional |= {"digests": self.digests and self.digests.to_dict(), "early_rules": self.early_rules}
        content = {"version": 1, "train": self.train, "val": self.val}
        return json.dumps(content | {key: value for key, value in optional.items() if value}, indent=1)

    def digests_only(self) -> "SavedSplit":
        """Return the split without names, for an export, which must not reveal them."""
        return SavedSplit((), (), digests=self.history)

    @property
    def history(self) -> History:
        """Return the images' history. The first two releases stored no digests, so their images are known by name."""
        return self.digests or self.history_by_name

    @property
    def history_by_name(self) -> History:
        return reduce(operator.or_, (History.of_names(each.train, each.val) for each in self.sets or [self]))


def split_file_of(results: Path) -> str:
    """Return the name of the file that says which images a results file leaves out."""
    return f"{results.stem}.{SPLIT_FILE}"


def history_in(folder: Location) -> History:
    """Return the history of a checkpoint or export. Weights from elsewhere have an empty one."""
    return SavedSplit.read(folder).history if SPLIT_FILE in folder.names() else History()


def _names(records: Sequence[Record]) -> list[str]:
    paths = [os.path.abspath(record.path) for record in records]
    root = os.path.commonpath({os.path.dirname(path) for path in paths} or {os.sep})
    return [path[len(root) :].lstrip(os.sep).replace(os.sep, "/") for path in paths]
