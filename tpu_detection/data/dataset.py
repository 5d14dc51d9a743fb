"""Read a labelled data set in any supported format."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tpu_detection.data.assembly import ImageCheck, assemble
from tpu_detection.data.folders import Source
from tpu_detection.data.formats import READERS, detect
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.problems import Fault, Problem, Problems, refusal
from tpu_detection.data.review import all_have_masks, review
from tpu_detection.records import Split

_DEFAULTS = ReadOptions()


@dataclass(frozen=True)
class DataSet:
    path: Path
    format: str | None
    """None where no labels were found."""
    splits: dict[str, Split]
    """Those found of "train", "val" and "test", or just "all". Each has the same classes."""
    problems: tuple[Problem, ...]
    has_masks: bool
    """Whether every object but the crowds has a mask."""
    has_keypoints: bool


def read_dataset(path: str | Path, *, options: ReadOptions = _DEFAULTS, need_images: bool = True) -> DataSet:
    """Read a folder, annotation file or data.yaml. One InputError lists all that would stop training."""
    dataset = survey_dataset(path, options, "quick" if need_images else "optional")
    if any(problem.fatal for problem in dataset.problems):
        raise refusal(Path(path), dataset.problems)
    return dataset


def survey_dataset(path: str | Path, options: ReadOptions, image_check: ImageCheck) -> DataSet:
    """All that can be read, with the fatal problems among the others."""
    path = Path(os.path.expanduser(path))
    problems = Problems()
    name, splits = None, {}
    with problems.at(path), _without_garbage_collection():
        if not os.path.exists(path):
            raise Fault(
                "There is no such file or folder", "Give a local folder, annotation file or data.yaml"
            )
        source = Source(path)
        name, files = detect(source, options, problems)
        draft = READERS[name].read(files, source, options, problems)
        splits = assemble(draft, source, options, image_check, problems)
        review(splits, path, options, problems)
    return DataSet(
        path=path,
        format=name,
        splits=splits,
        problems=problems.errors_first(),
        has_masks=all_have_masks(splits.values()),
        has_keypoints=any(split.keypoints for split in splits.values()),
    )


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Reading makes millions of objects that all stay, and the collector would scan them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
