"""The folder that a run writes to, on a disk or in an object store."""

import itertools
import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pydantic

from tpu_detection.config import Config
from tpu_detection.core.storage import Location, StoreError
from tpu_detection.core.versioned import read_versioned
from tpu_detection.data.saved_split import SPLIT_FILE, SavedSplit
from tpu_detection.errors import InputError
from tpu_detection.runs.checkpoint import Manifest, write_checkpoint
from tpu_detection.runs.checkpoint_store import CHECKPOINTS, checkpoint_at, prune
from tpu_detection.runs.logbook import LOG, TENSORBOARD, Logbook
from tpu_detection.runs.outbox import Outbox
from tpu_detection.runs.run_lock import RunLock

logger = logging.getLogger(__name__)

RECORD, CONFIG, METRICS, RESULTS, REPORT = "run.json", "config.yaml", "metrics.json", "results.json", "report.html"
PROGRAMS, PROFILE = "compiled-programs", "profile"
# The record goes last, so that a half-cleared folder is still known as a run's.
_OUTPUTS = (METRICS, RESULTS, REPORT, CHECKPOINTS, TENSORBOARD, LOG, SPLIT_FILE, CONFIG, RECORD)
_UPLOAD_SECONDS = 60
_VERSION = 1


class RunRecord(pydantic.BaseModel):
    """What run.json holds: how the run was started. config.yaml cannot say, since users edit it."""

    version: int = _VERSION
    request: str
    """A digest of the config and flags as they were given."""
    data_digest: str
    content_digest: str = ""
    config: Config
    started: float = 0
    """In seconds since 1970."""


def default_folder(name: str, is_own: Callable[[Location, RunRecord], bool]) -> Location:
    """runs/NAME, runs/NAME-2 and so on: the unfinished run that `is_own`, or else a new folder."""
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
    """Nothing is written before `start`, so a run that fails its checks leaves the folder as it was.

    scratch: a local folder, where files on their way to an object store are made.
    """

    def __init__(self, location: Location, scratch: Path, overwrite: bool) -> None:
        self.location, self._overwrite = location, overwrite
        self._local = scratch / "outputs" if location.is_remote else location.path
        self._lock = RunLock(location)
        self._uploaded_at = time.monotonic()

    def open(self, lock: bool = True) -> RunRecord | None:
        """The run to go on with, if the folder holds one."""
        if self._local.exists() and not self._local.is_dir():
            raise InputError(f"--out {self.location} is a file. Give a folder.")
        if not self._outputs():
            return None
        if lock:
            self._lock.acquire()
        if self._overwrite:
            return None
        if RECORD not in (found := self._outputs()):
            raise InputError(
                f"{self.location} holds {found[0]} but no {RECORD}, so it is not a run that can be resumed. Choose "
                "another --out, or replace what is there with --overwrite."
            )
        record = _read_record(self.location)
        if lock:
            self._outbox_of(record).send()
        return record

    def start(self, record: RunRecord, split: SavedSplit, history: Sequence[dict[str, Any]], *, is_new: bool) -> None:
        self._lock.acquire()
        if is_new and self._outputs() and not self._overwrite:
            raise InputError(f"Another process has started a run in {self.location}. Choose another --out.")
        for name in _OUTPUTS if is_new else (METRICS, TENSORBOARD):
            (self.location / name).remove()
        self._outbox = self._outbox_of(record if is_new else _read_record(self.location))
        if is_new:
            self._outbox.clear()
        present = self.location.names()
        texts = {RECORD: record.model_dump_json(indent=2), CONFIG: record.config.to_yaml(), SPLIT_FILE: split.to_json()}
        for name, text in texts.items():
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

    def prune(self, latest: int, keep: int, best: int | None) -> None:
        with suppress(StoreError):  # The next save tries again.
            prune(self.location, latest, keep, [best])

    def send_checkpoints(self) -> None:
        """Those that are waiting. A run cannot finish without them."""
        try:
            self._outbox.send()
        except StoreError as error:
            raise StoreError(
                f"{error} The checkpoint is kept in {self._outbox.folder}, and the same command sends it from there."
            ) from error

    def log(self, row: dict[str, Any]) -> None:
        self._logbook.add(row)
        if time.monotonic() - self._uploaded_at > _UPLOAD_SECONDS:
            self.upload_logs()

    def upload_logs(self) -> None:
        """And any waiting checkpoint. A failure costs nothing, since the next upload is of the whole log."""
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
        """A local path to write that output to."""
        yield self._local / name
        self._upload(name)

    def finished_metrics(self) -> dict[str, Any] | None:
        """metrics.json is the last thing that a run writes."""
        try:
            return dict(json.loads((self.location / METRICS).read()))
        except (FileNotFoundError, json.JSONDecodeError):
            return None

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
    way_out = f"Go on in a new --out, with --resume-from {folder}."
    return read_versioned(folder / RECORD, RunRecord, lambda fault: InputError(f"{fault} {way_out}"))
