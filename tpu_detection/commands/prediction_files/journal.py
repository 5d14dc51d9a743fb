"""Write predictions.json so that a stopped `predict` loses nothing and a rerun resumes.

Each finished input is appended to a journal at once, and the JSON file is assembled from that.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tpu_detection.core.records import Detection
from tpu_detection.core.thresholds import Thresholds
from tpu_detection.data.identity.history import History
from tpu_detection.data.reading.predicted import JOURNAL_NAME, RESULTS_NAME
from tpu_detection.errors import InputError
from tpu_detection.storage.atomic_file import replacing
from tpu_detection.storage.folder_lock import FolderLock

FORMAT_VERSION = 1
LOCK_NAME = f"{JOURNAL_NAME}.lock"

Entry = dict[str, Any]


class Journal:
    """A journal lists the finished inputs. From `begin` to `close`, no other `predict` can write to its folder.

    settings: all that the detections depend on. An earlier journal with other settings is discarded.
    """

    def __init__(self, out: Path, settings: Mapping[str, Any], inputs: Sequence[Path]) -> None:
        self._path, self._results = out / JOURNAL_NAME, out / RESULTS_NAME
        self._head = json.dumps({"version": FORMAT_VERSION, **settings}) + "\n"
        self._thresholds = {key: value for key, value in settings.items() if "threshold" in key}
        self._stamps = {str(path): _stamp(path) for path in inputs}
        self.lock = FolderLock(out / LOCK_NAME, str(out))

    def begin(self) -> None:
        """Lock the folder, and keep the earlier lines of inputs that are still wanted and unchanged."""
        self.lock.acquire()
        is_resumed = False
        with suppress(OSError, UnicodeError), self._path.open() as earlier:
            is_resumed = earlier.readline() == self._head
        with replacing(self._path) as file:
            file.write(self._head)
            for entry in self._lines() if is_resumed else ():
                if entry["stamp"] == self._stamps.get(entry["path"]):
                    file.write(json.dumps(entry) + "\n")

    def close(self) -> None:
        if self.lock.is_held:
            with suppress(OSError):  # Windows cannot remove an open file.
                self._path.with_name(LOCK_NAME).unlink()
        self.lock.release()

    def add(self, entry: Entry) -> None:
        self.lock.confirm()
        try:
            with self._path.open("a") as file:
                file.write(json.dumps(entry | {"stamp": self._stamps[entry["path"]]}) + "\n")
        except OSError as error:
            raise InputError(f"Cannot write {self._path}: {error.strerror}. Free some space, and run again.") from error

    def entries(self, kind: str | None = None) -> Iterator[Entry]:
        """Yield the entries, or only those with the key `kind`: `detections` for images, `frames` for videos."""
        for entry in self._lines():
            if entry.pop("stamp") and (kind is None or kind in entry):
                yield entry

    def write_results(
        self, classes: Sequence[str], unreadable: Mapping[str, str], history: History, finished: bool = True
    ) -> None:
        self.lock.confirm()
        with replacing(self._results) as file:
            file.write(f'{{"version": {FORMAT_VERSION}, "classes": {json.dumps(classes)}, "images": [')
            for number, entry in enumerate(self.entries("detections")):
                file.write((",\n" if number else "\n") + json.dumps(entry))
            rest: dict[str, Any] = {
                **self._thresholds,
                "unreadable": [{"path": path, "error": error} for path, error in unreadable.items()],
            }
            rest |= {"trained_on": history.to_dict()} if history.trained else {}
            rest |= {"videos": videos} if (videos := list(self.entries("frames"))) else {}
            file.write("\n], " + json.dumps(rest | ({} if finished else {"finished": False}))[1:] + "\n")

    def remove(self) -> None:
        self.lock.confirm()
        self._path.unlink()

    def _lines(self) -> Iterator[Entry]:
        with self._path.open() as file, suppress(ValueError):  # A kill may have cut the last line.
            next(file)
            yield from map(json.loads, file)


def threshold_keys(thresholds: Thresholds, classes: Sequence[str]) -> Entry:
    """Describe the thresholds in use. `score_threshold` is the highest, above which no detection is missing."""
    values = thresholds.of_each(classes)
    by_class = {"class_thresholds": dict(zip(classes, values, strict=True))} if len(set(values)) > 1 else {}
    return {"score_threshold": max(values), **by_class}


def as_json(detection: Detection, classes: Sequence[str]) -> Entry:
    entry: Entry = {
        "class": classes[detection.label - 1],
        "label": detection.label,
        "score": round(detection.score, 5),
        "box": [round(each, 2) for each in detection.box],
    }
    if detection.mask is not None:
        entry["mask"] = detection.mask
    if detection.keypoints is not None:
        entry["keypoints"] = detection.keypoints.round(2).tolist()
    return entry


def _stamp(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return "missing"
    return f"{status.st_size} {status.st_mtime_ns}"
