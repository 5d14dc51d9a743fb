"""Keep two processes out of one folder, with a lock that the kernel frees when its holder dies."""

import os
from pathlib import Path

import filelock

from tpu_detection.errors import InputError


class FolderLock:
    """This locks `file`. Messages call the place that it guards `folder`."""

    def __init__(self, file: Path, folder: str) -> None:
        self._file, self._folder = file, folder
        self._lock = filelock.FileLock(file, thread_local=False)
        self._taken: os.stat_result | None = None

    @property
    def was_taken(self) -> bool:
        return self._taken is not None

    @property
    def is_held(self) -> bool:
        """True if the lock was taken and its file is still there. While that is open, no new file reuses its inode."""
        try:
            return self._taken is not None and os.path.samestat(self._taken, self._file.stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def acquire(self) -> None:
        try:
            self._lock.acquire(timeout=0)
            self._taken = self._file.stat()
        except filelock.Timeout:
            raise in_use(self._folder, "Another process") from None
        except (OSError, NotImplementedError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"Cannot write {self._file}: {cause}. Choose another --out.") from error

    def confirm(self) -> None:
        """Raise an error if the folder was removed since it was locked. Call it before writing."""
        if not self.is_held:
            raise removed(self._folder)

    def release(self) -> None:
        self._taken = None
        self._lock.release()


def in_use(folder: str, holder: str) -> InputError:
    return InputError(f"{holder} is still running in {folder}. Stop it, or choose another --out.")


def removed(folder: str) -> InputError:
    return InputError(
        f"{folder} was removed or moved while this command ran, and another may be using that name. Nothing more was "
        "written there. Run the command again."
    )
