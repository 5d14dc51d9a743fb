"""Keep, rename and merge the classes of a data set, as `--classes` says."""

import difflib
from collections.abc import Sequence
from dataclasses import replace

from tpu_detection.core.records import Split
from tpu_detection.data.dataset import DataSet
from tpu_detection.data.reading.check_dataset import all_have_masks, annotations_of
from tpu_detection.data.reading.problems import show
from tpu_detection.errors import InputError

THE_REST = "*"


def new_names(choice: Sequence[str], classes: Sequence[str]) -> dict[str, str]:
    """The new name of each of `classes` that is kept, in the order of `choice`."""
    pairs = [_pair(item, classes) for item in choice]
    stated = dict(pairs)
    if twice := [old for old, new in pairs if stated[old] != new]:
        raise InputError(f"--classes gives {twice[0]!r} two names. Remove one.")
    rest = [name for name in classes if name not in stated]
    names: dict[str, str] = {}
    for old, new in pairs:
        if old in classes:
            names[old] = new
        elif old == THE_REST:
            names |= {name: name if new == THE_REST or name in stated.values() else new for name in rest}
    # Labels that were made with the trained model already have the new names.
    return names | {name: name for name in rest if name in stated.values()}


def check_choice(choice: Sequence[str], datasets: Sequence[DataSet]) -> None:
    classes = list(dict.fromkeys(name for dataset in datasets for name in _classes(dataset)))
    for old, _ in (_pair(item, classes) for item in choice):
        if old not in classes and old != THE_REST:
            hint = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(old, classes, n=1))
            raise InputError(f"--classes names {old!r}, but the data's classes are {show(classes)}.{hint}")


def with_classes(dataset: DataSet, choice: Sequence[str] | None) -> DataSet:
    """An image whose objects are all left out stays, as background."""
    if not choice or not dataset.splits:
        return dataset
    names = new_names(choice, _classes(dataset))
    splits = {key: renamed(split, names, tuple(dict.fromkeys(names.values()))) for key, split in dataset.splits.items()}
    if all(each.crowd for each in annotations_of(splits.values())):
        raise InputError(f"No object of {dataset.path} is left with the classes {show(list(choice))}. Keep more.")
    return replace(dataset, splits=splits, has_masks=all_have_masks(splits.values()))


def renamed(split: Split, names: dict[str, str], classes: tuple[str, ...]) -> Split:
    """The split with `classes`. A merged class has the category id of its first part."""
    places = {name: label for label, name in enumerate(classes, 1)}
    labels = {label: places[names[name]] for label, name in enumerate(split.classes, 1) if name in names}
    records = tuple(
        replace(r, annotations=tuple(replace(a, label=labels[a.label]) for a in r.annotations if a.label in labels))
        for r in split.records
    )
    ids = {new: split.category_ids[old - 1] for old, new in reversed(labels.items())}
    spare = max(split.category_ids, default=0)
    return Split(records, classes, tuple(ids.get(label, spare + label) for label in places.values()), split.keypoints)


def _classes(dataset: DataSet) -> tuple[str, ...]:
    return next(iter(dataset.splits.values())).classes if dataset.splits else ()


def _pair(item: str, classes: Sequence[str]) -> tuple[str, str]:
    old, sign, new = (" ".join(part.split()) for part in item.rpartition("="))
    if item in classes or not sign:
        return (item, item) if item in classes else (new, new)
    if not (old and new):
        raise InputError(f"--classes has {item!r}. Write a name to keep it, or old=new to rename it.")
    return old, new
