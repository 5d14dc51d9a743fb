"""Read a labelled data set in any supported format."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tpu_detection.core.garbage import collector_paused
from tpu_detection.core.records import Split
from tpu_detection.data.formats import READERS, detect, unread
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.reading.check_dataset import all_have_masks, review
from tpu_detection.data.reading.discovery import Source
from tpu_detection.data.reading.losses import check_balance
from tpu_detection.data.reading.problems import Fault, Problem, Problems, refusal
from tpu_detection.data.reading.to_records import SKIPPED, ImageCheck, assemble
from tpu_detection.data.remote import local_copy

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

    @property
    def skipped(self) -> int:
        """How many bad images were left out."""
        return sum(len(problem.places) for problem in self.problems if problem.cause.endswith(SKIPPED))


def read_dataset(path: str | Path, *, options: ReadOptions = _DEFAULTS, need_images: bool = True) -> DataSet:
    """Read a folder, annotation file or data.yaml, or its URL. One InputError lists all that would stop training."""
    dataset = survey_dataset(path, options, "quick" if need_images else "optional")
    if any(problem.fatal for problem in dataset.problems):
        raise refusal(dataset.path, dataset.problems)
    return dataset


def survey_dataset(path: str | Path, options: ReadOptions, image_check: ImageCheck) -> DataSet:
    """All that can be read, with the fatal problems among the others."""
    path = local_copy(path)
    problems = Problems()
    name, splits, source = None, {}, None
    files: list[Path] = []
    with problems.at(path), collector_paused():
        if not os.path.exists(path):
            raise Fault("There is no such file or folder", "Give a folder, annotation file or data.yaml")
        source = Source(path)
        name, files = detect(source, options, problems)
        draft = READERS[name].read(files, source, options, problems)
        splits = assemble(draft, source, options, image_check, problems)
        check_balance(problems)
        review(splits, path, options, problems)
    if problems.fatal and source and not any(r.annotations for each in splits.values() for r in each.records):
        with suppress(Fault):  # The folder is past a limit, which is already reported.
            # A reader that took another tool's files for its own would blame the wrong thing.
            if (found := unread.recognise(source)) and (
                not files or name == "yolo" or found[1].suffix == files[0].suffix
            ):
                name, splits, problems = None, {}, Problems()
                problems.error(*found)
    return DataSet(
        path=path,
        format=name,
        splits=splits,
        problems=problems.errors_first(),
        has_masks=all_have_masks(splits.values()),
        has_keypoints=any(split.keypoints for split in splits.values()),
    )
