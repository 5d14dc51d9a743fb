"""Store compiled programs with a run, so that it does not compile again on the next VM.

A front end caches programs in a temporary local folder, and trusts what it finds there. So a stored program is copied
to that folder only if it matches its digest.
"""

import hashlib
import logging
import re
from contextlib import suppress
from pathlib import Path

from tpu_detection.errors import InputError
from tpu_detection.machine.environment import version_of
from tpu_detection.storage.location import Location

logger = logging.getLogger(__name__)

_STORED_NAME = r"(\w+)\.([0-9a-f]{32})"


class StoredPrograms:
    """Syncs the run's `folder` with the front end's `local` cache, if it has one. A failure costs only a compile."""

    def __init__(self, folder: Location, local: Path | None) -> None:
        self._folder, self._local = folder, local
        self._known = {path.name for path in self._local_programs()}

    def restore(self) -> None:
        if self._local is None:
            return
        try:
            for name in self._folder.names():
                if not (match := re.fullmatch(_STORED_NAME, name)):
                    continue
                if match[2] == _digest(content := (self._folder / name).read()):
                    Location.of(self._local / match[1]).write(content)
                    self._known.add(match[1])
                else:
                    logger.info("%s is damaged or outdated, so it is compiled again.", self._folder / name)
                    (self._folder / name).remove()
        except (InputError, OSError) as error:
            logger.warning("Compiled programs cannot be read, so they are compiled again. %s", error)

    def store(self) -> None:
        """Copy what has been compiled since the last call."""
        try:
            for path in [path for path in self._local_programs() if path.name not in self._known]:
                self._known.add(path.name)
                content = path.read_bytes()
                (self._folder / f"{path.name}.{_digest(content)}").write(content)
        except (InputError, OSError) as error:
            logger.warning("A compiled program cannot be kept, so a resumed run will compile it again. %s", error)

    def discard(self) -> None:
        """Delete the stored programs, which a finished run no longer needs."""
        with suppress(InputError, OSError):
            self._folder.remove_files(_STORED_NAME)

    def _local_programs(self) -> list[Path]:
        return list(self._local.glob("*")) if self._local else []


def _digest(program: bytes) -> str:
    """Hash a program together with the libraries' versions, so that one from other versions is rejected."""
    versions = [version_of(package) for package in ("torch", "torch_xla", "torch_tpu", "libtpu")]
    return hashlib.sha256(repr(versions).encode() + program).hexdigest()[:32]
