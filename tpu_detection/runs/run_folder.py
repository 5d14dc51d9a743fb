"""The folder that a run writes to, on a disk or in an object store."""

import itertools
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pydantic

from tpu_detection.config import Config
from tpu_detection.core.storage import Location
from tpu_detection.core.versioned import read_versioned
from tpu_detection.data.saved_split import SPLIT_FILE, SavedSplit
from tpu_detection.data.training_data import TrainingData
from tpu_detection.errors import InputError
from tpu_detection.runs.checkpoint_store import CHECKPOINTS
from tpu_detection.runs.logbook import LOG, TENSORBOARD, Logbook
from tpu_detection.runs.run_lock import RunLock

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


def default_folder(name: str, request: str, data: TrainingData) -> Location:
    """runs/NAME, runs/NAME-2 and so on: the unfinished run of the same command, or else a new folder."""
    for number in itertools.count(1):
        folder = Location.of(Path("runs", name if number == 1 else f"{name}-{number}"))
        if not folder.path.exists():
            break
        if RECORD in (names := folder.names()) and METRICS not in names:
            try:
                record = _read_record(folder)
            except InputError:
                continue
            if record.request == request and data.matches(record.data_digest, record.content_digest):
                break
    return folder


class RunFolder:
    """Nothing is written before `start`, so a run that fails its checks leaves the folder as it was.

    scratch: a local folder, where files on their way to an object store are made.
    """

    def __init__(self, location: Location, scratch: Path, overwrite: bool) -> None:
        self.location, self._overwrite = location, overwrite
        self._local = scratch / "outputs" if location.is_remote else location.path
        self._lock = RunLock(location)
        self._uploaded_at = time.monotonic()

    def open(self) -> RunRecord | None:
        """The run to go on with, if the folder holds one."""
        if self._local.exists() and not self._local.is_dir():
            raise InputError(f"--out {self.location} is a file. Give a folder.")
        if not self._outputs():
            return None
        self._lock.acquire()
        if self._overwrite:
            return None
        if RECORD not in (found := self._outputs()):
            raise InputError(
                f"{self.location} holds {found[0]} but no {RECORD}, so it is not a run that can be resumed. Choose "
                "another --out, or replace what is there with --overwrite."
            )
        return _read_record(self.location)

    def start(self, record: RunRecord, split: SavedSplit, history: Sequence[dict[str, Any]], *, is_new: bool) -> None:
        self._lock.acquire()
        if is_new and self._outputs() and not self._overwrite:
            raise InputError(f"Another process has started a run in {self.location}. Choose another --out.")
        for name in _OUTPUTS if is_new else (METRICS, TENSORBOARD):
            (self.location / name).remove()
        present = self.location.names()
        texts = {RECORD: record.model_dump_json(indent=2), CONFIG: record.config.to_yaml(), SPLIT_FILE: split.to_json()}
        for name, text in texts.items():
            if name not in present:
                (self.location / name).write(text.encode())
        self._logbook = Logbook(self._local, history)

    def close(self) -> None:
        self._lock.release()

    def confirm_lock(self) -> None:
        self._lock.confirm()

    def log(self, row: dict[str, Any]) -> None:
        self._logbook.add(row)
        if time.monotonic() - self._uploaded_at > _UPLOAD_SECONDS:
            self.upload_logs()

    def upload_logs(self) -> None:
        self._upload(LOG, self._logbook.events)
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

    def _outputs(self) -> list[str]:
        return [name for name in self.location.names() if name in _OUTPUTS]


def _read_record(folder: Location) -> RunRecord:
    way_out = f"Go on in a new --out, with --resume-from {folder}."
    return read_versioned(folder / RECORD, RunRecord, lambda fault: InputError(f"{fault} {way_out}"))
