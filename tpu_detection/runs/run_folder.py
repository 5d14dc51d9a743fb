"""Manage the folder that a run writes to, on a disk or in an object store."""

import itertools
import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pydantic

from tpu_detection.config import Config, load_config
from tpu_detection.core.thresholds import Thresholds
from tpu_detection.data.splitting.saved_split import SPLIT_FILE, SavedSplit
from tpu_detection.errors import InputError
from tpu_detection.evaluation.label_errors.csv_file import remove_label_errors, write_label_errors
from tpu_detection.evaluation.label_errors.review import LabelReview
from tpu_detection.evaluation.report import REPORT_SIGNATURE
from tpu_detection.evaluation.results import RESULTS_SIGNATURE
from tpu_detection.runs.checkpoint import Manifest, add_thresholds, write_checkpoint
from tpu_detection.runs.checkpoint_store import CHECKPOINTS, checkpoint_at, prune, remove_checkpoints
from tpu_detection.runs.logbook import LOG, TENSORBOARD, Logbook, remove_events
from tpu_detection.runs.outbox import Outbox
from tpu_detection.runs.run_lock import RunLock
from tpu_detection.storage.location import Location, StoreError
from tpu_detection.storage.ownership import check_replaceable
from tpu_detection.storage.versioned_json import read_versioned

logger = logging.getLogger(__name__)

RECORD, CONFIG, METRICS, RESULTS, REPORT = "run.json", "config.yaml", "metrics.json", "results.json", "report.html"
PROGRAMS, PROFILE = "compiled-programs", "profile"
LABEL_ERRORS = "label_errors"
"""The stem of a CSV file. It is not among `_OUTPUTS`: a file that is in its way gives it another name."""
_OUTPUTS = (METRICS, RESULTS, REPORT, CHECKPOINTS, TENSORBOARD, LOG, SPLIT_FILE, CONFIG, RECORD)
_SIGNATURES = {
    RECORD: rb'\{\s*"version": ?\d+,\s*"request": ?"',
    METRICS: rb'\{.*"fallbacks": ',
    RESULTS: RESULTS_SIGNATURE,
    REPORT: REPORT_SIGNATURE,
}
"""How each of these files begins when we wrote it. The user may have put a file of their own under its name."""
_UPLOAD_SECONDS = 60


class RunRecord(pydantic.BaseModel):
    """What run.json holds: how the run was started. config.yaml cannot say, since users edit it."""

    version: int = 1
    request: str
    """A digest of the config and flags as they were given."""
    data_digest: str
    content_digest: str = ""
    config: Config
    started: float = 0
    """When the run began, in seconds since 1970."""


def default_folder(name: str, is_own: Callable[[Location, RunRecord], bool]) -> Location:
    """Choose among runs/NAME, runs/NAME-2 and so on: an unfinished run that `is_own` accepts, or else a new folder."""
    for number in itertools.count(1):
        folder = Location.of(Path("runs", name if number == 1 else f"{name}-{number}"))
        if not folder.path.exists():
            break
        with suppress(InputError):
            if METRICS not in folder.names() and (record := record_in(folder)) and is_own(folder, record):
                break
    return folder


def record_in(folder: Location) -> RunRecord | None:
    return _read_record(folder) if RECORD in folder.names() else None


class RunFolder:
    """A run's folder is not written to before `start`, so a run that fails its checks leaves it as it was.

    scratch: a local folder, where files on their way to an object store are made.
    """

    def __init__(self, location: Location, scratch: Path, overwrite: bool) -> None:
        self.location, self._overwrite = location, overwrite
        self._local = scratch / "outputs" if location.is_remote else location.path
        self._lock = RunLock(location)
        self._uploaded_at = time.monotonic()
        self._unsent_thresholds: dict[int, Thresholds] = {}

    def open(self, lock: bool = True) -> RunRecord | None:
        """Return the record of the run to resume, if the folder holds one."""
        if self._local.exists() and not self._local.is_dir():
            raise InputError(f"--out {self.location} is a file. Give a folder.")
        if not self._outputs():
            return None
        self._check_is_a_run()  # First, so that no lock file is left in a folder that is not ours.
        if self._overwrite:
            check_replaceable(self.location / RECORD, _SIGNATURES[RECORD], "Move it away, or choose another --out.")
        if lock:
            self._lock.acquire()
        if self._overwrite:
            return None
        record = _read_record(self.location)
        if lock:
            self._outbox_of(record).send()
        return record

    def start(self, record: RunRecord, split: SavedSplit, history: Sequence[dict[str, Any]], *, is_new: bool) -> None:
        self._lock.acquire()
        if is_new and self._outputs() and not self._overwrite:
            raise InputError(f"Another process has started a run in {self.location}. Choose another --out.")
        self._check_is_a_run()
        for name in _SIGNATURES.keys() & self._outputs():
            check_replaceable(self.location / name, _SIGNATURES[name], "Move it away, or choose another --out.")
        (self.location / METRICS).remove()
        remove_events(self.location)
        if is_new:
            self._clear(record.config)
        self._outbox = self._outbox_of(record if is_new else _read_record(self.location))
        if is_new:
            self._outbox.clear()
            (self.location / RECORD).write(record.model_dump_json(indent=2).encode())
        present = self.location.names()
        for name, text in {CONFIG: record.config.to_yaml(), SPLIT_FILE: split.to_json()}.items():
            if name not in present:
                (self.location / name).write(text.encode())
        self._logbook = Logbook(self._local, history)

    def close(self) -> None:
        self._lock.release()

    def save(self, manifest: Manifest, files: Mapping[str, bytes], keep: int, best: int | None) -> Location:
        """Write a checkpoint, and prune the earlier ones. If the store is down, it waits on the local disk."""
        target = checkpoint_at(self.location, manifest.step)
        try:
            self._lock.confirm()
            write_checkpoint(target, manifest, files)
        except StoreError as error:
            self._outbox.keep(manifest, files, error)
            prune(self._outbox.folder, manifest.step, 1, [best])
            return checkpoint_at(self._outbox.folder, manifest.step)
        self.upload_logs()
        self.prune(manifest.step, keep, best)
        return target

    def add_thresholds(self, step: int, thresholds: Thresholds) -> None:
        """Store the thresholds in that step's checkpoint. If the store is down, they go with the next ones."""
        self._unsent_thresholds[step] = thresholds
        with suppress(StoreError):
            self._send_thresholds()

    def _send_thresholds(self) -> None:
        for step, thresholds in list(self._unsent_thresholds.items()):
            if step in self._outbox.steps:
                add_thresholds(checkpoint_at(self._outbox.folder, step), thresholds)
            else:
                self._lock.confirm()
                add_thresholds(checkpoint_at(self.location, step), thresholds)
            del self._unsent_thresholds[step]

    def prune(self, latest: int, keep: int, best: int | None) -> None:
        with suppress(StoreError):  # The next save tries again.
            self._lock.confirm()
            prune(self.location, latest, keep, [best])

    def send_checkpoints(self, latest: int) -> None:
        """Send the checkpoints that wait in the outbox. A run cannot finish without them."""
        try:
            self._outbox.send()
        except StoreError as error:
            raise StoreError(
                f"{error} The checkpoint is kept in {self._outbox.folder}, and the same command sends it from there."
            ) from error
        self._send_thresholds()
        if latest in self._outbox.lost:
            raise InputError(
                f"The checkpoint of step {latest} was damaged while it waited in {self._outbox.folder}. Run the same "
                "command again, which repeats the last steps."
            )

    def log(self, row: dict[str, Any]) -> None:
        if not self.location.is_remote:
            self._lock.confirm()
        self._logbook.add(row)
        if time.monotonic() - self._uploaded_at > _UPLOAD_SECONDS:
            self.upload_logs()

    def upload_logs(self) -> None:
        """Upload the logs and any waiting checkpoint. A failure is harmless, since each upload sends the whole log."""
        try:
            self._upload(LOG, self._logbook.events)
        except StoreError as error:
            logger.warning("%s The run goes on.", error)
        if self._outbox.steps:
            with suppress(StoreError):
                self._lock.confirm()
                self._outbox.send()
        self._uploaded_at = time.monotonic()

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a local path for the output `name`, and then upload the file if the run is remote."""
        self._lock.confirm()
        if name in _SIGNATURES and not self.location.is_remote:
            check_replaceable(self.location / name, _SIGNATURES[name], "Move it away, and run the same command again.")
        yield self._local / name
        self._upload(name)

    def write_label_errors(self, reviews: Sequence[LabelReview]) -> str:
        """Write the list of likely label errors, and return the file's name."""
        self._lock.confirm()
        return write_label_errors(self.location, LABEL_ERRORS, reviews)

    def finish(self, metrics: Mapping[str, Any]) -> None:
        self._lock.confirm()
        (self.location / METRICS).write((json.dumps(metrics, indent=2) + "\n").encode())

    def finished_metrics(self) -> dict[str, Any] | None:
        """Return the final metrics, or None if the run has not finished. It writes metrics.json last."""
        try:
            return dict(json.loads((self.location / METRICS).read()))
        except (FileNotFoundError, json.JSONDecodeError):
            return None

    def _check_is_a_run(self) -> None:
        if (found := self._outputs()) and RECORD not in found:
            raise InputError(
                f"{self.location} holds {found[0]} but no {RECORD}, so it is not a run, and is never overwritten. "
                "Choose another --out."
            )

    def _clear(self, config: Config) -> None:
        """Remove an earlier run's files. Its record stays, so that a half-cleared folder is still known as a run's."""
        for name in (RESULTS, REPORT, LOG, SPLIT_FILE):
            (self.location / name).remove()
        remove_label_errors(self.location, LABEL_ERRORS)
        remove_checkpoints(self.location)
        if CONFIG not in (names := self.location.names()):
            return
        file, written = self.location / CONFIG, None
        with suppress(InputError):
            written = _read_record(self.location).config.to_yaml().encode()
        if (text := file.read()) != written:  # The user has edited it, perhaps to pass it as --config.
            with suppress(InputError):
                if not load_config(file.text).differences(config):
                    return
            kept = next(name for n in itertools.count(1) if (name := f"config-edited-{n}.yaml") not in names)
            (self.location / kept).write(text)
            logger.info("%s was edited, and is kept as %s.", file, kept)
        file.remove()

    def _upload(self, *names: str) -> None:
        if self.location.is_remote:
            self._lock.confirm()
            for name in names:
                (self.location / name).write((self._local / name).read_bytes())

    def _outbox_of(self, record: RunRecord) -> Outbox:
        return Outbox(self.location, f"{record.request} {record.data_digest} {record.started}")

    def _outputs(self) -> list[str]:
        return [name for name in self.location.names() if name in _OUTPUTS]


def _read_record(folder: Location) -> RunRecord:
    way_out = f"Continue in a new --out, with --resume-from {folder}."
    return read_versioned(folder / RECORD, RunRecord, lambda fault: InputError(f"{fault} {way_out}"))
