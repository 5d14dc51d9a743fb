"""Write a run's log, as JSON lines and for TensorBoard."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

# Not its SummaryWriter, which imports TensorFlow where that is installed, and TensorFlow may claim the TPU.
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from tpu_detection.core.log_rows import TrainingRow, parse_row
from tpu_detection.errors import InputError
from tpu_detection.storage.location import Location

LOG, TENSORBOARD = "log.jsonl", "tensorboard"


class Logbook:
    """A logbook rewrites both logs from `rows`, so that steps which a resumed run repeats appear only once."""

    def __init__(self, folder: Path, rows: Sequence[dict[str, Any]]) -> None:
        self._folder = folder
        # A running TensorBoard reads a file only forwards, so this one gets a new name.
        self.events = f"{TENSORBOARD}/events.out.tfevents.{time.time_ns()}"
        remove_events(Location.of(folder))
        (folder / LOG).unlink(missing_ok=True)
        self._append(rows, [Event(wall_time=time.time(), file_version="brain.Event:2")])

    def add(self, row: dict[str, Any]) -> None:
        self._append([row], [])

    def _append(self, rows: Sequence[dict[str, Any]], first_events: list[Event]) -> None:
        try:
            (self._folder / TENSORBOARD).mkdir(parents=True, exist_ok=True)
            with (self._folder / LOG).open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
            with (self._folder / self.events).open("ab") as events:
                for event in [*first_events, *map(_event, rows)]:
                    RecordWriter(events).write(event.SerializeToString())
        except OSError as error:
            raise InputError(
                f"Cannot write the log in {self._folder}: {error.strerror}. Free some space, then run the same "
                "command again."
            ) from error


def remove_events(run: Location) -> None:
    """Remove our TensorBoard files. Other writers put a host's name after the time, so their files stay."""
    (run / TENSORBOARD).remove_files(r"events\.out\.tfevents\.\d+")


def read_log(run: Location) -> list[dict[str, Any]]:
    """Return the log's rows, up to the first that was not completely written."""
    rows = []
    with suppress(FileNotFoundError, ValueError):
        for line in (run / LOG).read().splitlines():
            rows.append(json.loads(line))
    return rows


def _event(row: dict[str, Any]) -> Event:
    event = Event(wall_time=row["time"], step=row["step"])
    group = "train" if isinstance(parse_row(row), TrainingRow) else "validation"
    for key, value in row.items():
        if key not in ("step", "time") and value is not None:
            event.summary.value.add(tag=f"{group}/{key}", simple_value=value)
    return event
