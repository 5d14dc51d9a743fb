"""Which files `predict` reads, and where it puts their pictures."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from tpu_detection.data.images import IMAGE_SUFFIXES, PICTURE_SUFFIX
from tpu_detection.data.reading.discovery import walk
from tpu_detection.data.reading.problems import Fault
from tpu_detection.errors import InputError
from tpu_detection.inference.video import VIDEO_SUFFIXES

VIDEO_SUFFIX = ".pred.mp4"
_OURS = re.compile(r"(^predictions|\.pred)\.(jsonl?|jpg|mp4)$", re.IGNORECASE)
_LONGEST_STEM = 200
"""Bytes. A file's name may have 255."""
RESULTS_NAME = "predictions.json"
# Phones save HEIC, which Pillow cannot read. Such a file is to be reported, not passed over.
_IMAGE_SUFFIXES = {*IMAGE_SUFFIXES, ".heic", ".heif", *VIDEO_SUFFIXES}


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
            if os.path.exists(each) and not os.path.isfile(each):  # Opening a pipe would wait for ever.
                problems[str(each)] = f"{each} is a pipe or a device. Save the image as a file."
            else:
                images.setdefault(each.parent.resolve() / each.name, each)
    return list(images.values()), problems


class PicturePlaces:
    """Gives each input a place under `out` for its picture, in folders like its own. None is an input's, or taken."""

    def __init__(self, inputs: Sequence[Path], out: Path) -> None:
        self._inputs, self._out = {_identity(each) for each in inputs} - {None}, out
        if _identity(out / RESULTS_NAME) in self._inputs:
            raise InputError(f"{out / RESULTS_NAME} is an input, and would be overwritten. Choose another --out.")
        self._root = os.path.commonpath([os.path.dirname(os.path.abspath(each)) for each in inputs])
        self._taken: set[str] = set()

    def reserve(self, name: str) -> None:
        self._taken.add(name.casefold())  # Some file systems ignore case.

    def take(self, source: Path, page: int | None = None, suffix: str = PICTURE_SUFFIX) -> str:
        """A path below `out`."""
        folder = Path(os.path.relpath(os.path.dirname(os.path.abspath(source)), self._root))
        # A folder may be named like a file of ours.
        folder = Path(*(f"{part}-folder" if _OURS.search(part) else part for part in folder.parts))
        for stem in numbered_stems(source, page):
            name = (folder / (stem + suffix)).as_posix()
            if name.casefold() not in self._taken and _identity(self._out / name) not in self._inputs:
                break
        self.reserve(name)
        return name


def numbered_stems(source: Path, page: int | None) -> Iterator[str]:
    """a, a-2, a-3 and so on, for the file a.jpg."""
    stem = os.fsencode(source.stem)[:_LONGEST_STEM].decode(errors="ignore") + ("" if page is None else f"-page{page}")
    return (stem if number == 1 else f"{stem}-{number}" for number in count(1))


def _search(pattern: str) -> Iterator[Path]:
    """Images in a folder or matching a glob, but not hidden files or the pictures of an earlier run."""
    for match in [pattern] if os.path.isdir(pattern) else glob.glob(pattern, recursive=True):
        try:
            paths = walk(Path(match), odd_ones=True) if os.path.isdir(match) else [Path(match)]
        except Fault as fault:
            raise fault.about(Path(match)) from None
        for path in paths:
            if path.suffix.lower() in _IMAGE_SUFFIXES and not path.name.endswith((PICTURE_SUFFIX, VIDEO_SUFFIX)):
                yield path


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every name and link of one file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
