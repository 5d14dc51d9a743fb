"""Keep compiled programs with a run, so that it does not compile again on the next VM.

torch_xla's persistent cache is a local folder that is fixed for the process, and it trusts what it finds there. So
it gets a temporary one, and only programs that match their digest are copied into that.
"""

import atexit
import hashlib
import logging
import os
import re
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from tpu_detection.backend.xla import private
from tpu_detection.core.storage import Location
from tpu_detection.errors import InputError
from tpu_detection.runtime.environment import version_of

logger = logging.getLogger(__name__)

_VARIABLE = "XLA_PERSISTENT_CACHE_PATH"
_folders: list[Path] = []


@cache
def start() -> None:
    """Call it before the first compile. A cache that the user has set up is left alone."""

    if _VARIABLE in os.environ or private.program_cache_exists():
        return
    try:
        folder = Path(tempfile.mkdtemp(prefix="tpu-detection-programs-"))
    except OSError:
        return
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ[_VARIABLE] = str(folder)
    try:
        private.count_cached_programs()  # This makes the cache, which reads the variable once.
    finally:
        del os.environ[_VARIABLE]
    _folders.append(folder)


class StoredPrograms:
    """A run's copy of the cache. Whatever goes wrong with it costs only a compile."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._known = {path.name for local in _folders for path in local.glob("*")}

    def restore(self) -> None:
        if not _folders:
            return
        try:
            for name in self._folder.names():
                match = re.fullmatch(r"(\w+)\.(\w+)", name)
                content = (self._folder / name).read() if match else b""
                if match and match[2] == _digest(content):
                    Location.of(_folders[0] / match[1]).write(content)
                    self._known.add(match[1])
                else:
                    logger.info("%s is damaged or from other versions, so it is compiled again.", self._folder / name)
                    (self._folder / name).remove()
        except (InputError, OSError) as error:
            logger.warning("Compiled programs cannot be read, so they are compiled again. %s", error)

    def store(self) -> None:
        """Copy what has been compiled since the last call."""
        try:
            for path in [path for local in _folders for path in local.glob("*") if path.name not in self._known]:
                self._known.add(path.name)
                content = path.read_bytes()
                (self._folder / f"{path.name}.{_digest(content)}").write(content)
        except (InputError, OSError) as error:
            logger.warning("A compiled program cannot be kept, so a resumed run will compile it again. %s", error)

    def discard(self) -> None:
        """A finished run has no use for them."""
        with suppress(InputError, OSError):
            self._folder.remove()


def _digest(program: bytes) -> str:
    """It covers the versions too, which makes a program from other ones look damaged."""
    versions = [version_of(package) for package in ("torch", "torch_xla", "libtpu")]
    return hashlib.sha256(repr(versions).encode() + program).hexdigest()[:32]
