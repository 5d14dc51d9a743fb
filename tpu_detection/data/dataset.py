"""Read a labelled data set in any supported format."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tpu_detection.core.records import Split
from tpu_detection.data.formats import READERS, detect, unread
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.reading.check_dataset import all_have_masks, review
from tpu_detection.data.reading.discovery import Source
from tpu_detection.data.reading.ledger import Account
from tpu_detection.data.reading.parsing import decoding_as
from tpu_detection.data.reading.problems import Fault, Problem, Problems, refusal
from tpu_detection.data.reading.raw_labels import Draft
from tpu_detection.data.reading.remote import local_copy
from tpu_detection.data.reading.to_records import SKIPPED, ImageCheck, assemble
from tpu_detection.data.reading.widening import finds_images, keep_within, wider_sources
from tpu_detection.process.garbage import collector_paused

_DEFAULTS = ReadOptions()


@dataclass(frozen=True)
class DataSet:
    path: Path
    format: str | None
    """The format's name, or None if no labels were found."""
    splits: dict[str, Split]
    """Whichever of "train", "val" and "test" were found, or just "all". Each has the same classes."""
    problems: tuple[Problem, ...]
    has_masks: bool
    """Whether every object but the crowds has a mask."""
    has_keypoints: bool
    entries: Account = field(default_factory=Account)
    """What became of the label files' rows and objects."""

    @property
    def classes(self) -> tuple[str, ...]:
        return next(iter(self.splits.values())).classes if self.splits else ()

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
    """Read all that can be read. Fatal problems are listed with the others, and not raised."""
    path = local_copy(path)
    splits = {}
    with collector_paused(), decoding_as(options.encoding):
        reading = _widened(_read(Source(path), options), options)
        name, problems = reading.format, reading.problems
        if reading.draft:
            with problems.at(path):
                splits = assemble(reading.draft, reading.source, options, image_check, problems)
                review(splits, path, options, problems)
    if problems.fatal and not any(record.annotations for split in splits.values() for record in split.records):
        with suppress(Fault):  # The folder is past a limit, which is already reported.
            # A reader that took another tool's files for its own would blame the wrong thing.
            if found := unread.recognise(reading.source, reading.files if name != "yolo" else ()):
                name, splits, problems = None, {}, Problems()
                problems.error(*found)
    return DataSet(
        path=path,
        format=name,
        splits=splits,
        problems=problems.errors_first(),
        has_masks=all_have_masks(splits.values()),
        has_keypoints=any(split.keypoints for split in splits.values()),
        entries=problems.ledger.total(),
    )


@dataclass
class _Reading:
    source: Source
    problems: Problems
    format: str | None = None
    files: Sequence[Path] = ()
    draft: Draft | None = None

    @property
    def has_images(self) -> bool:
        return self.draft is not None and finds_images(self.draft, self.source)

    @property
    def is_whole(self) -> bool:
        return self.draft is not None and not self.draft.lacks_names and self.has_images


def _read(source: Source, options: ReadOptions) -> _Reading:
    reading = _Reading(source, problems := Problems(options.allow_losses or options.early_rules))
    with problems.at(source.path):
        if not os.path.exists(source.path):
            raise Fault("There is no such file or folder", "Give a folder, annotation file or data.yaml")
        reading.format, reading.files = name, files = detect(source, options, problems)
        reading.draft = draft = READERS[name].read(files, source, options, problems)
        _name_strangers(draft, problems)
    return reading


def _name_strangers(draft: Draft, problems: Problems) -> None:
    """Report another tool's files among the set's own as being in another format, and not as having bad values."""
    if not (blamed := problems.blamed()):
        return
    understood = {image.label_file for image in draft.images if image.objects}
    found = (unread.recognise_among([file]) for file in blamed if understood and file not in understood)
    strangers = {file: fault for fault, file in filter(None, found)}
    problems.withdraw_errors(strangers)
    for file, fault in strangers.items():
        problems.error(fault, file)


def _widened(first: _Reading, options: ReadOptions) -> _Reading:
    """Where the path lacks its labels, images or classes' names, look for them in the folders above it."""
    best, path = first, first.source.path
    if first.is_whole or not os.path.exists(path) or (first.has_images and options.early_rules):
        return first
    takes_all = not first.source.is_file and first.format in (None, "yolo")
    nearby: list[tuple[Fault, Path]] = []
    with suppress(Fault):  # A folder is past a limit.
        for source in wider_sources(first.source, takes_all):
            wider = _read(source, replace(options, format="yolo") if first.format == "yolo" else options)
            if wider.draft and takes_all:
                keep_within(path, wider.draft, source, wider.problems)
            if wider.is_whole:
                return wider
            if wider.has_images and not best.has_images:
                best = wider
            elif wider.format:
                fault = Fault(f"There are {wider.format} labels nearby", f"To read them, give {source.root}")
                nearby.append((fault, wider.files[0]))
    if best.format is None and nearby:
        best.problems.error(*nearby[0])
    return best
