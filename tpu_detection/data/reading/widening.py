"""Read a set's files from one of its own folders, such as images or labels/train, when the rest lies above it."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from tpu_detection.data.reading.discovery import PART_WORDS, SPLIT_WORDS, Source, words
from tpu_detection.data.reading.problems import Fault, Problems
from tpu_detection.data.reading.raw_labels import Draft, DraftImage

_LEVELS = 3


def wider_sources(source: Source, takes_all_labels: bool) -> Iterator[Source]:
    """Yield the path as seen from each folder above it that may hold the whole set, the nearest first."""
    folder = source.path.parent if source.is_file else source.path
    for root in folder.parents[:_LEVELS]:
        unrelated: set[Path] = set()
        if not (_is_part(folder.name) or _is_part(root.name)):
            if source.images.files or not any(_is_part(each.name) for each in _folders_in(root)):
                return
            # The root may be a home folder or /tmp, so only neighbours that are named like a set's parts count.
            unrelated = {each for each in _folders_in(root) if each != folder and not _is_part(each.name)}
        yield Source(source.path, root, takes_all_labels=takes_all_labels, unrelated=unrelated)
        folder = root


def _is_part(name: str) -> bool:
    """True for a folder name such as PedMasks, JPEGImages, train2017 or obj_train_data."""
    own = words(name)
    if set(own) & SPLIT_WORDS.keys():
        return set(own) <= {*SPLIT_WORDS, *PART_WORDS, "data", "obj", "set"}
    return len(own) <= 2 and not PART_WORDS.isdisjoint(own)


def _folders_in(folder: Path) -> list[Path]:
    return [folder / name for _, names, _ in islice(os.walk(folder), 1) for name in names]


def finds_images(draft: Draft, source: Source) -> bool:
    return any(_file_of(image, draft, source) for image in draft.images)


def keep_within(folder: Path, draft: Draft, source: Source, problems: Problems) -> None:
    """Keep the images that lie in `folder` or whose labels do, and missing ones that are labelled beside those."""
    files = [(image, _file_of(image, draft, source)) for image in draft.images]
    inside = {id(image) for image, file in files if folder in (*image.label_file.parents, *(file or folder).parents)}
    homes = {(image.label_file.parent, image.split) for image in draft.images if id(image) in inside}
    draft.images = []
    for image, file in files:
        if id(image) in inside or (file is None and (image.label_file.parent, image.split) in homes):
            draft.images.append(image)
        else:
            problems.ledger.pass_over(image.label_file, len(image.objects))


def _file_of(image: DraftImage, draft: Draft, source: Source) -> Path | None:
    try:
        return image.file_among(draft.images_among or source.images)
    except Fault:  # Several files fit, which is reported with the images' other faults.
        return image.label_file
