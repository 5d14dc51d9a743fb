"""Keep, rename and merge the classes of a data set, as `--classes` says."""

import difflib
import logging
from collections.abc import Sequence
from dataclasses import replace

from tpu_detection.core.class_names import common_spellings, match_names, match_or_join
from tpu_detection.core.records import Split
from tpu_detection.data.dataset import DataSet
from tpu_detection.data.reading.check_dataset import all_have_masks, annotations_of
from tpu_detection.data.reading.problems import show
from tpu_detection.errors import InputError

logger = logging.getLogger(__name__)

THE_REST = "*"
_SETTING = "--classes, or data.classes in a config"


def new_names(choice: Sequence[str], classes: Sequence[str]) -> dict[str, str]:
    """Return the new name of each of `classes` that is kept, in the order of `choice`."""
    pairs = [_pair(item, classes) for item in choice]
    stated = dict(pairs)
    if twice := [old for old, new in pairs if stated[old] != new]:
        raise InputError(f"The classes to keep ({_SETTING}) give {twice[0]!r} two names. Remove one.")
    meant = match_or_join(classes, list(stated))
    rest = [name for name in classes if name not in meant]
    # Labels that were made with the trained model already have the new names.
    renamed_before = {name: new for name, new in match_names(classes, stated.values()).items() if name not in meant}
    names: dict[str, str] = {}
    for old, new in pairs:
        if old == THE_REST and old not in classes:
            names |= {name: name if new == THE_REST else new for name in rest}
        else:
            names |= {name: new for name in classes if meant.get(name) == old}
    return names | renamed_before


def check_choice(choice: Sequence[str], datasets: Sequence[DataSet]) -> None:
    classes = all_classes(datasets)
    named = [_pair(item, classes)[0] for item in choice]
    known = {THE_REST, *match_or_join(classes, named).values()}
    for old in named:
        if old not in known:
            hint = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(old, classes, n=1))
            raise InputError(
                f"{old!r} is among the classes to keep ({_SETTING}), but the data's classes are {show(classes)}.{hint}"
            )


def all_classes(datasets: Sequence[DataSet]) -> list[str]:
    return list(dict.fromkeys(name for dataset in datasets for name in dataset.classes))


def spelt_alike(datasets: Sequence[DataSet]) -> list[DataSet]:
    """Give each class the spelling that it has in the first set that knows it."""
    alike = []
    for dataset, changes in zip(datasets, common_spellings(each.classes for each in datasets), strict=True):
        if changes:
            logger.info("The classes of %s are read with an earlier set's names: %s", dataset.path, show(changes))
        classes = tuple(changes.get(name, name) for name in dataset.classes)
        splits = {key: replace(each, classes=classes) for key, each in dataset.splits.items()}
        alike.append(replace(dataset, splits=splits))
    return alike


def joined_as_in(split: Split, known: Sequence[str]) -> Split:
    """Merge categories of one name into one class, for a model that knows them as one."""
    found = match_or_join(split.classes, known)
    names = {name: found.get(name, name) for name in split.classes}
    if len(classes := tuple(dict.fromkeys(names.values()))) == len(names):
        return split
    joined = [name for name in found if name not in match_names(split.classes, known, synonyms=True)]
    logger.warning("The model does not tell %s apart, so those of one name are scored as one class.", show(joined))
    return renamed(split, names, classes)


def with_classes(dataset: DataSet, choice: Sequence[str] | None, among: Sequence[str] = ()) -> DataSet:
    """Keep the chosen classes. An image that loses all its objects stays, as background.

    among: the classes of all the data sets, if there are several.
    """
    if not choice or not dataset.splits:
        return dataset
    names = {old: new for old, new in new_names(choice, among or dataset.classes).items() if old in dataset.classes}
    splits = {key: renamed(split, names, tuple(dict.fromkeys(names.values()))) for key, split in dataset.splits.items()}
    if all(each.crowd for each in annotations_of(splits.values())):
        raise InputError(f"No object of {dataset.path} is left with the classes {show(list(choice))}. Keep more.")
    return replace(dataset, splits=splits, has_masks=all_have_masks(splits.values()))


def renamed(split: Split, names: dict[str, str], classes: tuple[str, ...]) -> Split:
    """Return the split with the new `classes`. A merged class has the category id of its first part."""
    places = {name: label for label, name in enumerate(classes, 1)}
    labels = {label: places[names[name]] for label, name in enumerate(split.classes, 1) if name in names}
    records = tuple(
        replace(r, annotations=tuple(replace(a, label=labels[a.label]) for a in r.annotations if a.label in labels))
        for r in split.records
    )
    ids = {new: split.category_ids[old - 1] for old, new in reversed(labels.items())}
    spare = max(split.category_ids, default=0)
    return Split(records, classes, tuple(ids.get(label, spare + label) for label in places.values()), split.keypoints)


def _pair(item: str, classes: Sequence[str]) -> tuple[str, str]:
    old, sign, new = (" ".join(part.split()) for part in item.rpartition("="))
    if item in classes or not sign:
        return (item, item) if item in classes else (new, new)
    if not (old and new):
        raise InputError(
            f"The classes to keep ({_SETTING}) have {item!r}. Write a name to keep it, or old=new to rename it."
        )
    return old, new
