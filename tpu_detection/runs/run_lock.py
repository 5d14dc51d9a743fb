"""Keep two processes out of one run folder, in a way that a killed process cannot leave behind.

On a disk the kernel's file lock does that. An object store has no locks, so the holder keeps rewriting a lease,
and a lease that stops changing is free. No clocks are compared.
"""

import hashlib
import json
import logging
import os
import socket
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from tpu_detection.errors import InputError
from tpu_detection.process.hurry import waiting_for
from tpu_detection.storage.folder_lock import FolderLock, in_use, removed
from tpu_detection.storage.location import Location

logger = logging.getLogger(__name__)

LOCK_FILE = ".lock"
RENEW_SECONDS = 5.0
_MISSED_RENEWALS = 6


class RunLock:
    def __init__(self, folder: Location) -> None:
        if folder.is_remote:
            name = f"tpu-detection-{hashlib.sha256(str(folder).encode()).hexdigest()[:16]}.lock"
            path = Path(tempfile.gettempdir(), name)
        else:
            path = folder.path / LOCK_FILE
        self._file = FolderLock(path, str(folder))
        self._lease = _Lease(folder, f"{_machine()}:{path}") if folder.is_remote else None

    def acquire(self) -> None:
        if self._file.was_taken:
            self.confirm()
            return
        self._file.acquire()
        if self._lease:
            self._lease.take()

    def confirm(self) -> None:
        """Raise an error if the folder was removed or this process has lost its lease. Call it before writing."""
        (self._lease or self._file).confirm()

    def release(self) -> None:
        if self._lease:
            self._lease.give_up()
        self._file.release()


class _Lease:
    """A lease is a file in the store that its holder keeps rewriting.

    guard: names the file lock that the holder also has. Whoever gets that lock knows that the holder is dead.
    """

    def __init__(self, folder: Location, guard: str) -> None:
        self._folder, self._file, self._guard = folder, folder / LOCK_FILE, guard
        self._token = uuid.uuid4().hex
        self._ended = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="tpu-detection-lease", daemon=True)

    def take(self) -> None:
        found = self._read()
        if found and found.get("guard") != self._guard:
            seconds = RENEW_SECONDS * _MISSED_RENEWALS
            logger.info(
                "Watching %s for %.0f s, to see whether the %s still runs.", self._folder, seconds, _holder(found)
            )
            for _ in range(_MISSED_RENEWALS):
                time.sleep(RENEW_SECONDS)
                if (latest := self._read()) and latest != found:
                    raise in_use(str(self._folder), f"The {_holder(latest)}")
        self._write()
        time.sleep(RENEW_SECONDS / 5)  # Of two that start together, the later write wins.
        self.confirm()
        self._renewer.start()

    def confirm(self) -> None:
        if (found := self._read()) is None:
            raise removed(str(self._folder))
        if found and found.get("token") != self._token:
            raise in_use(str(self._folder), f"The {_holder(found)}")

    def give_up(self) -> None:
        if self._renewer.is_alive():
            self._ended.set()
            with suppress(InputError, TimeoutError):
                with waiting_for("the store", RENEW_SECONDS):
                    self._renewer.join()
                self.confirm()
                self._file.remove()

    def _renew(self) -> None:
        while not self._ended.wait(RENEW_SECONDS):
            with suppress(InputError):  # The next save reports a lost lease or a lost connection.
                self.confirm()
                self._write()

    def _write(self) -> None:
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        lease = {"token": self._token, "guard": self._guard, "holder": holder, "renewal": uuid.uuid4().hex}
        self._file.write(json.dumps(lease).encode())

    def _read(self) -> dict[str, Any] | None:
        """Return the lease: None if there is none, and an empty dict if it is half written."""
        try:
            return dict(json.loads(self._file.read()))
        except InputError:
            raise
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            return {}


def _machine() -> str:
    """Identify this machine. Its name is not enough, since notebook platforms give many machines the same one."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{socket.gethostname()}:{boot.read_text().strip() if boot.exists() else uuid.getnode()}"


def _holder(lease: dict[str, Any]) -> str:
    return str(lease.get("holder", "other process"))
