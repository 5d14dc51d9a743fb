"""Read and write files on the local disk or, through fsspec, in an object store such as gs://.

An object store has no folders and cannot rename or append. All that it promises is that a file appears whole.
"""

import errno
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import tenacity

from tpu_detection.credentials import cause_of, without_secrets
from tpu_detection.errors import InputError
from tpu_detection.process.hurry import waiting_for
from tpu_detection.storage.atomic_file import atomic_write
from tpu_detection.storage.refusals import lacks_rights

_PACKAGES = {"gs": "gcsfs", "gcs": "gcsfs", "s3": "s3fs", "az": "adlfs", "abfs": "adlfs", "http": "aiohttp"}
_WITH_FOLDERS = ("sftp", "ssh", "ftp", "smb", "hdfs", "webhdfs", "local")
"""The protocols that need `makedirs`. On an object store it would inspect the bucket, or even create it."""
_URL = r"(?:\w+::)*\w{2,}://"
"""How a URL begins. fsspec chains protocols, as in simplecache::gs://bucket/data and zip://data::gs://bucket/data.zip."""
_PATH_AND_REST = re.compile(rf"(https?://[^?]*)(.*)|({_URL}.*?)(::{_URL}.*|)", re.DOTALL)

Result = TypeVar("Result")
_LASTING = (FileNotFoundError, IsADirectoryError, NotADirectoryError, InputError)
_HURRIED_SECONDS, _HURRIED_BYTES_A_SECOND = 4, 2 * 2**20
"""How long a request may take after a stop signal. A slow upload is still worth more than a local copy."""
RETRIES = tenacity.Retrying(
    retry=tenacity.retry_if_exception(
        lambda error: isinstance(error, Exception) and not isinstance(error, _LASTING) and not lacks_rights(error)
    ),
    wait=tenacity.wait_random_exponential(0.25, 8),
    stop=tenacity.stop_after_attempt(7),
    reraise=True,
)


class StoreError(InputError):
    """A request to a store failed on every retry. It may still succeed later."""


def retried(request: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
    """Call a store, and retry with growing pauses if it fails."""
    size = sum(len(each) for each in arguments if isinstance(each, bytes))
    with waiting_for("the store", _HURRIED_SECONDS + size / _HURRIED_BYTES_A_SECOND):
        return RETRIES.copy()(request, *arguments, **options)


def explain(error: Exception, place: "Location") -> str:
    """Describe why a request failed, and what the user can do."""
    cause = " ".join(cause_of(error, place.text).split()).rstrip(".") or type(error).__name__
    if not place.is_remote:
        return f"{cause}. Check free space and permissions, then try again."
    if not lacks_rights(error):
        return f"{cause}. Check the connection, the bucket and your access, then try again."
    scopes = " On a Google Cloud VM, its access scopes must allow it too." if re.match("gc?s:", place.text) else ""
    return f"access is denied ({cause}). Log in with an account that has that right, then try again.{scopes}"


def cache_folder(kind: str, key: str) -> Path:
    """Return the folder in the user's cache that belongs to `key`."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tpu_detection", kind)
    return home / hashlib.sha256(key.encode(errors="replace")).hexdigest()[:16]


@dataclass(frozen=True, repr=False)
class Location:
    """A file or folder. A missing file raises FileNotFoundError, and any other failure an InputError."""

    text: str
    """The path or URL with any password or token, so use it only for opening. `str` gives what may be shown."""

    @staticmethod
    def of(place: "str | os.PathLike[str] | Location") -> "Location":
        if isinstance(place, Location):
            return place
        text = os.fspath(place).removeprefix("file://")
        if re.match(_URL, text):
            path, rest = Location(text)._path_and_rest
            return Location(re.sub(r"(?<=[^:/])/+$", "", path) + rest)
        if re.match(_URL.removesuffix("/"), text):
            raise InputError(f"{text} looks like a URL that lost a slash, as in a Path. Pass the URL as a string.")
        return Location(str(Path(text).expanduser()))

    def __str__(self) -> str:
        return without_secrets(self.text)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __truediv__(self, name: str) -> "Location":
        path, rest = self._path_and_rest
        return Location(f"{path}/{name}{rest}" if self.is_remote else str(Path(self.text, name)))

    @property
    def _path_and_rest(self) -> tuple[str, str]:
        """Split the text into the path and what follows it: a web address's query, or the later URLs of a chain."""
        parts = _PATH_AND_REST.fullmatch(self.text)
        return (parts[1] or parts[3], parts[2] or parts[4] or "") if parts else (self.text, "")

    @property
    def is_remote(self) -> bool:
        return "://" in self.text

    @property
    def is_web(self) -> bool:
        return self.text.lower().startswith(("http://", "https://"))

    @property
    def path(self) -> Path:
        assert not self.is_remote
        return Path(self.text)

    @property
    def name(self) -> str:
        if not self.is_remote:
            return Path(os.path.abspath(self.text)).name
        return self._path_and_rest[0].rpartition("/")[2].partition("?")[0]

    @property
    def title(self) -> str:
        """Return the name without any login, so that a run or a report can be named after it."""
        return Location(str(self)).name

    @property
    def parent(self) -> "Location":
        path, rest = self._path_and_rest
        return Location(path.rpartition("/")[0] + rest if self.is_remote else str(self.path.parent))

    def names(self) -> list[str]:
        """List the folder. The list is empty if there is no such folder."""
        try:
            with self._doing("list"):
                if not self.is_remote:
                    return sorted(os.listdir(self.text)) if self.path.is_dir() else []
                store, key = self.in_store()
                inside = (each.rstrip("/") for each in retried(store.ls, key, detail=False))
                return sorted(each.rpartition("/")[2] for each in inside if each != key)
        except FileNotFoundError:
            return []

    def read(self) -> bytes:
        with self._doing("read"):
            if not self.is_remote:
                return self.path.read_bytes()
            store, key = self.in_store()
            return retried(store.cat_file, key)

    def write(self, content: bytes) -> None:
        """Replace the file completely or not at all, even if the machine is switched off."""
        with self._doing("write"):
            if self.is_remote:
                store, key = self.in_store()
                if self.text.partition(":")[0] in _WITH_FOLDERS:
                    retried(store.makedirs, key.rpartition("/")[0], exist_ok=True)
                retried(store.pipe_file, key, content)
                return
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self.path, self.path.with_name(f".{self.name}.partial"), sync=True) as draft:
                draft.write_bytes(content)

    def remove(self) -> None:
        """Remove the file, or the folder with all its content, if it exists."""
        with self._doing("remove"):
            if self.is_remote:
                store, key = self.in_store()
                # Not `rm(recursive=True)`, which would read brackets in the name as a pattern.
                for each in retried(store.find, key):
                    with suppress(FileNotFoundError):  # An attempt that seemed to fail has removed it.
                        retried(store.rm_file, each)
            elif self.path.is_dir() and not self.path.is_symlink():
                shutil.rmtree(self.path)
            else:
                self.path.unlink(missing_ok=True)

    def remove_files(self, pattern: str) -> None:
        """Remove the files whose names match, and their drafts. Remove the folder too if that empties it."""
        for name in self.names():
            if re.fullmatch(rf"(?:{pattern})|\.(?:{pattern})\.partial", name):
                (self / name).remove()
        if not self.is_remote:
            with suppress(OSError):
                self.path.rmdir()

    def in_store(self) -> tuple[Any, str]:
        """Return fsspec's file system, and the path within it."""
        import fsspec

        try:
            store, key = fsspec.core.url_to_fs(self.text)
        except (ImportError, ValueError) as error:
            package = _PACKAGES.get(self.text.partition(":")[0].replace("https", "http"))
            way_out = f"Run: pip install {package}" if package else "Check the part before ://"
            raise InputError(f"Cannot open {self}: {cause_of(error, self.text)}. {way_out}") from None
        store.invalidate_cache()  # Another process may have written since.
        return store, key.rstrip("/")

    @contextmanager
    def _doing(self, action: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # Each store's client has error classes of its own.
            # A traceback would print the client's own error, with the whole URL.
            origin = error if str(self) == self.text else None
            if isinstance(error, FileNotFoundError) and action != "write" and not lacks_rights(error):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from origin
            kind = StoreError if self.is_remote else InputError
            raise kind(f"Cannot {action} {self}: {explain(error, self)}") from origin
