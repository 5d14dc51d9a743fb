"""Find the files that `predict` reads, and choose where their pictures go."""

import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from tpu_detection.credentials import without_secrets
from tpu_detection.data.pixels.images import IMAGE_SUFFIXES, PICTURE_SUFFIX
from tpu_detection.data.reading.discovery import walk
from tpu_detection.data.reading.predicted import RESULTS_NAME, SIGNATURES, numbered_stems, own_copies
from tpu_detection.data.reading.problems import Fault
from tpu_detection.errors import InputError
from tpu_detection.inference.video import is_video
from tpu_detection.storage.location import Location
from tpu_detection.storage.ownership import begins_with, check_replaceable, is_our_picture, is_preview

VIDEO_SUFFIX, LINES_SUFFIX = ".pred.mp4", ".pred.jsonl"
_OURS = re.compile(r"(^predictions|\.pred)\.(jsonl?|jpg|mp4)$", re.IGNORECASE)
_LINES_SIGNATURE = rb'\{"frame": \d+, "seconds": '
# Phones save HEIC, which Pillow cannot read. Such a file is reported, not skipped.
_IMAGE_SUFFIXES = {*IMAGE_SUFFIXES, ".heic", ".heif"}


def find_images(inputs: Sequence[str | Path]) -> tuple[list[Path], dict[str, str]]:
    """Return the files that `inputs` name, each once, and a message for each input that names none."""
    images: dict[Path, Path] = {}
    problems, named = {}, set()
    for name in map(str, inputs):
        path = os.path.expanduser(name)
        found = [Path(path)] if os.path.isfile(path) else sorted(_search(path))
        named.add(Path(path))
        if not found and "://" in name:
            name = without_secrets(name)
            problems[name] = f"{name} is a URL, and images are read from the local disk. Copy or mount them there."
        elif not found:
            cause = "holds no images" if os.path.isdir(path) else "does not exist, and matches no images"
            problems[name] = f"{name} {cause}. Give image files, folders or patterns such as 'photos/*.jpg'."
        for each in found:
            if os.path.exists(each) and not os.path.isfile(each):  # Opening a pipe would wait for ever.
                problems[str(each)] = f"{each} is a pipe or a device. Save the image as a file."
            else:
                images.setdefault(each.parent.resolve() / each.name, each)
    copies = own_copies(list(images.values())) - named
    return [each for each in images.values() if each not in copies], problems


class PicturePlaces:
    """This names each input's picture under `out`, mirroring the input's folders. It never picks a user's file."""

    def __init__(self, inputs: Sequence[Path], out: Path) -> None:
        self._inputs, self._out = {_identity(each) for each in inputs} - {None}, out
        if _identity(out / RESULTS_NAME) in self._inputs:
            raise InputError(f"{out / RESULTS_NAME} is an input, and would be overwritten. Choose another --out.")
        for name, signature in SIGNATURES.items():
            check_replaceable(Location(str(out / name)), signature, "Move it away, or choose another --out.")
        self._root = os.path.commonpath([os.path.dirname(os.path.abspath(each)) for each in inputs])
        self._taken: set[str] = set()

    def reserve(self, name: str) -> None:
        self._taken.add(name.casefold())  # Some file systems ignore case.

    def take(self, file: Path, page: int | None = None, suffix: str = PICTURE_SUFFIX) -> str:
        """Reserve a free name for the picture of `file`, and return it as a path relative to `out`."""
        folder = Path(os.path.relpath(os.path.dirname(os.path.abspath(file)), self._root))
        # A folder may be named like a file of ours.
        folder = Path(*(f"{part}-folder" if _OURS.search(part) else part for part in folder.parts))
        for stem in numbered_stems(file, page):
            name = (folder / (stem + suffix)).as_posix()
            if name.casefold() not in self._taken and self._is_free(name):
                break
        self.reserve(name)
        return name

    def _is_free(self, name: str) -> bool:
        path = self._out / name
        if _identity(path) in self._inputs:
            return False
        # A video's lines are written first, and show that it is ours.
        if name.endswith(VIDEO_SUFFIX) and (lines := self._out / lines_of(name)).exists():
            return begins_with(Location(str(lines)), _LINES_SIGNATURE)
        return not path.exists() or is_our_picture(path) or name in self._listed

    @cached_property
    def _listed(self) -> set[str]:
        """Return the pictures that an earlier predictions.json lists. Earlier releases did not mark theirs."""
        try:
            return {each["picture"] for each in json.loads((self._out / RESULTS_NAME).read_bytes())["images"]}
        except (OSError, ValueError, KeyError, TypeError):
            return set()


def lines_of(video: str) -> str:
    return video.removesuffix(VIDEO_SUFFIX) + LINES_SUFFIX


def video_of(lines: str) -> str:
    return lines.removesuffix(LINES_SUFFIX) + VIDEO_SUFFIX


def _search(pattern: str) -> Iterator[Path]:
    """Yield the images and videos in a folder or glob, except hidden files and our own pictures."""
    for match in [pattern] if os.path.isdir(pattern) else glob.glob(pattern, recursive=True):
        try:
            paths = walk(Path(match), odd_ones=True) if os.path.isdir(match) else [Path(match)]
        except Fault as fault:
            raise fault.about(Path(match)) from None
        for path in paths:
            is_ours = path.name.endswith((PICTURE_SUFFIX, VIDEO_SUFFIX)) or is_preview(path.parent, path.name)
            if not is_ours and (path.suffix.lower() in _IMAGE_SUFFIXES or is_video(path)):
                yield path


def _identity(path: Path) -> tuple[int, int] | None:
    """Return a key that all names and links of one file share."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
