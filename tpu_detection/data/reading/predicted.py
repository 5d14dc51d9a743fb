"""Recognise the files that `predict` wrote among its inputs, so that they are not read as further inputs."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from tpu_detection.storage.location import Location
from tpu_detection.storage.ownership import begins_with

RESULTS_NAME, JOURNAL_NAME = "predictions.json", "predictions.jsonl"
SIGNATURES = {
    RESULTS_NAME: rb'\{"version": \d+, "classes": \[[^\n]*\], "images": \[\n',
    JOURNAL_NAME: rb'\{"version": \d+, "model": ',
}
COPIES, COCO_FILE = "images", "annotations/instances_default.json"
LABEL_NAMES = ("annotations", "labels", "data.yaml", "classes.txt", "train.txt")
"""What `--save-labels` writes beside the copies."""
_LABEL_SIGNATURES = {COCO_FILE: rb'\{"info": \{\}, "licenses": \[\], ', "data.yaml": rb"path: \./\ntrain: train\.txt\n"}
_LABEL_SUFFIXES = (".json", ".jsonl", ".xml", ".txt", ".csv", ".parquet")
_LONGEST_STEM = 200
"""The limit is in bytes, of which a file's name may have 255."""


def numbered_stems(source: Path, page: int | None) -> Iterator[str]:
    """Yield a, a-2, a-3 and so on, for the file a.jpg."""
    stem = os.fsencode(source.stem)[:_LONGEST_STEM].decode(errors="ignore") + ("" if page is None else f"-page{page}")
    return (stem if number == 1 else f"{stem}-{number}" for number in count(1))


def frame_stems(video: Path, frame: int) -> Iterator[str]:
    """Yield names for a video's frame. The number is padded, so that tools list the frames in order."""
    return (f"{stem}-frame{frame:06d}" for stem in numbered_stems(video, None))


def copy_name(stem: str, source: Path) -> str:
    """Return a file name that labelling tools and YOLO's lists accept."""
    return stem.strip().lstrip(".").replace("\n", " ").replace("\\", "_") + source.suffix


def own_copies(paths: Sequence[Path]) -> set[Path]:
    """Return the files that `--save-labels` has copied from others among `paths`."""
    parents = {path.parent for path in paths}
    if not (folders := {each for each in parents if each.name == COPIES and _holds(each.parent, SIGNATURES)}):
        return set()
    originals = defaultdict(list)
    for path in paths:
        if path.parent not in folders and path.is_file():
            originals[copy_name(next(numbered_stems(path, None)), path)].append(path)
    stems = {Path(name).stem for name in originals}

    def is_copy(path: Path, stem: str) -> bool:
        if (page := re.fullmatch(r"(.*)-page\d+", stem)) and originals[page[1] + path.suffix]:
            return True
        if (frame := re.fullmatch(r"(.*)-frame\d{6,}", stem)) and {frame[1], re.sub(r"-\d+$", "", frame[1])} & stems:
            return True
        return path.is_file() and any(filecmp.cmp(path, each) for each in originals[stem + path.suffix])

    inside = (path for path in paths if path.parent in folders)
    return {path for path in inside if is_copy(path, path.stem) or is_copy(path, re.sub(r"-\d+$", "", path.stem))}


def without_saved_labels(files: list[Path], root: Path) -> list[Path]:
    """Leave out a model's labels for copies of the data set's images, unless the set has no other labels."""
    folders = [file.parent for file in files if file.name == RESULTS_NAME and file.parent != root]
    if not (folders := [folder for folder in folders if _holds(folder, _LABEL_SIGNATURES)]):
        return files
    copies = own_copies(files)
    with_new_images = {file.parent for file in files if file not in copies}
    saved = {
        folder / name
        for folder in folders
        if folder / COPIES not in with_new_images
        for name in (COPIES, *LABEL_NAMES, *SIGNATURES)
    }
    rest = [file for file in files if file not in saved and file.parent not in saved]
    return rest if any(file.suffix.lower() in _LABEL_SUFFIXES for file in rest) else files


def _holds(folder: Path, signatures: dict[str, bytes]) -> bool:
    return any(begins_with(Location(str(folder / name)), head) for name, head in signatures.items())
