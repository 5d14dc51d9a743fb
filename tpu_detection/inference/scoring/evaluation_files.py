"""Check the files that `evaluate` is to write, and find what its report can say of the model's run."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tpu_detection.core.log_rows import LogRow, parse_row
from tpu_detection.errors import InputError
from tpu_detection.evaluation.label_errors.csv_file import write_label_errors
from tpu_detection.evaluation.label_errors.review import LabelReview
from tpu_detection.evaluation.report import REPORT_SIGNATURE, Origin
from tpu_detection.inference.threshold_choice import THRESHOLDS_SIGNATURE, require_unedited
from tpu_detection.runs.checkpoint import MANIFEST, read_manifest
from tpu_detection.runs.checkpoint_store import best_step, checkpoint_title, run_of
from tpu_detection.runs.logbook import read_log
from tpu_detection.runs.run_folder import LABEL_ERRORS, RECORD, REPORT, RESULTS, record_in
from tpu_detection.storage.location import Location
from tpu_detection.storage.ownership import check_replaceable
from tpu_detection.wording import counted

if TYPE_CHECKING:
    from tpu_detection.inference.ready_detector import ReadyDetector

logger = logging.getLogger(__name__)

Place = str | os.PathLike[str] | None


def check_outputs(report: Place, thresholds: Place, results: Place) -> tuple[Path | None, Path | None]:
    """Return the paths of the report and of the thresholds, or refuse them before any long work."""
    page = check_output(report, "--report", REPORT_SIGNATURE)
    if page and page.name == REPORT and page.with_name(RECORD).exists():
        raise InputError(f"{page} is its run's own report, and is never overwritten. Give --report a new file.")
    places = [os.path.realpath(Location.of(each).text) for each in (report, thresholds, results) if each is not None]
    if len(set(places)) < len(places):
        raise InputError("Two of --report, --save-thresholds and --save-results name one file. Give each its own.")
    if file := check_output(thresholds, "--save-thresholds", THRESHOLDS_SIGNATURE):
        require_unedited(file)
    return page, file


def check_output(place: Place, flag: str, signature: bytes) -> Path | None:
    if place is None:
        return None
    if (file := Location.of(place)).is_remote:
        raise InputError(f"{file} is a URL. Give {flag} a local file.")
    if file.path.is_dir():
        raise InputError(f"{file} is a folder. Give {flag} the name of a file.")
    check_replaceable(file, signature, f"Give {flag} a new file.")
    if file.path.is_file() or not file.path.exists():  # A pipe is written to in place.
        folder = next(each for each in file.path.absolute().parents if each.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(f"Cannot write {file}: {folder} is not a writable folder. Give {flag} another place.")
    return file.path


def write_list_beside(page: Path, review: LabelReview) -> str | None:
    """Write the likely label errors beside the report, and return the file's name. A pipe has no such place."""
    if page.exists() and not page.is_file():
        return None
    page = page.resolve() if page.is_symlink() else page
    name = write_label_errors(Location.of(page.parent), f"{page.stem}.{LABEL_ERRORS}", [review])
    logger.info("Wrote %s, with %s.", page.with_name(name), counted(len(review.suspects), "possible label error"))
    return name


def run_of_results(results: Path) -> Location | None:
    """Return the run whose own results.json this is, if any."""
    return Location.of(results.parent) if results.name == RESULTS and results.with_name(RECORD).exists() else None


def describe_origin(detector: "ReadyDetector | None", results: Path | None, split: str | None) -> Origin:
    """Name what was scored, with its run's log and settings as far as they can be read."""
    title, run, config = "Model", None, None
    log: list[LogRow] = []
    best = None
    with suppress(InputError, KeyError, TypeError):  # A run that is damaged must not cost the report.
        if results:
            title = results.name
            if (run := run_of_results(results)) and (record := record_in(run)):
                title, config = run.title, record.config
        elif detector and (folder := detector.folder):
            title = folder.title
            if MANIFEST in folder.names():
                manifest = read_manifest(folder)
                title, run, config = checkpoint_title(folder, manifest.step), run_of(folder), manifest.config
        if run and config:
            rows = read_log(run)
            log, best = [parse_row(row) for row in rows], best_step(rows, config.model.task)
    settings = config.shareable().to_yaml() if config else ""
    return Origin(f"{title}, on the split {split}" if split else title, log, best, settings)
