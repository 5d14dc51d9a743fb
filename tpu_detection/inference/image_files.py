"""Which files `predict` reads, and where it puts their pictures."""

import glob
import os
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from tpu_detection.data.images import IMAGE_SUFFIXES
from tpu_detection.errors import InputError

PICTURE_SUFFIX = ".pred.jpg"
RESULTS_NAME = "predictions.json"
# Phones save HEIC, which Pillow cannot read. Such a file is to be reported, not passed over.
_IMAGE_SUFFIXES = {*IMAGE_SUFFIXES, ".heic", ".heif"}


def find_images(inputs: Sequence[str | Path]) -> tuple[list[Path], dict[str, str]]:
    """The files that `inputs` name, each once, and a message for each input that names none."""
    images: dict[Path, Path] = {}
    problems = {}
    for name in map(str, inputs):
        path = os.path.expanduser(name)
        found = [Path(path)] if os.path.isfile(path) else sorted(_search(path))
        if not found and "://" in name:
            problems[name] = f"{name} is a URL, and images are read from the local disk. Copy or mount them there."
        elif not found:
            cause = "holds no images" if os.path.isdir(path) else "does not exist, and matches no images"
            problems[name] = f"{name} {cause}. Give image files, folders or patterns such as 'photos/*.jpg'."
        for each in found:
            images.setdefault(each.parent.resolve() / each.name, each)
    return list(images.values()), problems


def picture_paths(images: Sequence[Path], out: Path) -> dict[Path, Path]:
    """A place under `out` for each image's picture. No two are the same, and none is an input."""
    inputs = {_identity(image) for image in images} - {None}
    if _identity(out / RESULTS_NAME) in inputs:
        raise InputError(f"{out / RESULTS_NAME} is an input, and would be overwritten. Choose another --out.")
    folders = [os.path.dirname(os.path.abspath(image)) for image in images]
    root = os.path.commonpath(folders)
    pictures = {}
    taken = set()
    for image, folder in zip(images, folders, strict=True):
        for number in count(1):
            stem = image.stem if number == 1 else f"{image.stem}-{number}"
            picture = out / os.path.relpath(folder, root) / (stem + PICTURE_SUFFIX)
            # Some file systems ignore case.
            if str(picture).casefold() not in taken and _identity(picture) not in inputs:
                break
        taken.add(str(picture).casefold())
        pictures[image] = picture
    return pictures


def _search(pattern: str) -> Iterator[Path]:
    """Images in a folder or matching a glob, but not hidden files or the pictures of an earlier run."""
    for match in [pattern] if os.path.isdir(pattern) else glob.glob(pattern, recursive=True):
        if os.path.isdir(match):
            paths = glob.glob(os.path.join(glob.escape(match), "**", "*"), recursive=True)
        else:
            paths = [match]
        for path in map(Path, paths):
            is_image = path.suffix.lower() in _IMAGE_SUFFIXES and not path.is_dir()
            if is_image and not path.name.endswith(PICTURE_SUFFIX):
                yield path


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every name and link of one file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
