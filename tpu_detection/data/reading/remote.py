"""Copy a data set from an object store to the local disk, where the readers and the loader are fast."""

import errno
import json
import logging
import os
import shutil
from contextlib import closing
from pathlib import Path
from typing import Any

import fsspec
from filelock import FileLock
from tqdm import tqdm

from tpu_detection.errors import InputError
from tpu_detection.process.prefetch import prefetch
from tpu_detection.storage.location import Location, cache_folder, explain, retried
from tpu_detection.storage.refusals import lacks_rights

logger = logging.getLogger(__name__)

_DOWNLOADS_AT_ONCE, _DOWNLOADS_AHEAD = 32, 4096
# The stores' names for the metadata that changes with a file's content.
_VERSION_KEYS = ("size", "generation", "etag", "ETag", "mtime", "LastModified", "updated", "created", "modify")


def local_copy(place: str | os.PathLike[str]) -> Path:
    """Return a local path as it is, or copy a URL's files. Only what changed since the last call is fetched."""
    source = Location.of(place)
    if not source.is_remote:
        return source.path
    try:
        return _copy_with_images(source)
    except InputError:
        raise
    except Exception as error:  # Each store's client has error classes of its own.
        if isinstance(error, FileNotFoundError) and not lacks_rights(error):
            raise InputError(f"There is no {source}. Check the bucket and the path.") from None
        raise _failure(source, error) from None


def _failure(source: Location, error: Exception) -> InputError:
    cache = cache_folder("data", "").parent
    if isinstance(error, OSError) and (error.errno == errno.ENOSPC or _is_near(error.filename, cache)):
        return InputError(
            f"Cannot copy {source} to {cache}: {error.strerror}. Check free space and permissions there, or set "
            "XDG_CACHE_HOME to another folder."
        )
    return InputError(f"Cannot copy {source}: {explain(error, source)}")


def _is_near(file: Any, folder: Path) -> bool:
    """True if the file is in the folder, or on the way there."""
    return isinstance(file, str | Path) and (Path(file).is_relative_to(folder) or folder.is_relative_to(file))


def _copy_with_images(source: Location) -> Path:
    store, key = source.in_store()
    folder = source
    if retried(store.info, key)["type"] != "directory":
        folder = source.parent.parent if source.parent.name.lower() == "annotations" else source.parent
    home = cache_folder("data", str(folder))
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / "lock"):
        _mirror(folder, home / "files", home / "versions.jsonl")
    return home / "files" / key.removeprefix(folder.in_store()[1]).lstrip("/")


def _mirror(source: Location, target: Path, journal: Path) -> None:
    """Copy the files. `journal` gets a line for each finished download, so that a stopped copy can resume."""
    store, root = source.in_store()
    # fsspec's own search passes over a folder that it cannot list. Object stores have another, which raises.
    strictly = {"on_error": "raise"} if type(store).find is fsspec.AbstractFileSystem.find else {}
    listed = retried(store.find, root, detail=True, **strictly)
    files = {key[len(root) :].lstrip("/"): info for key, info in listed.items()}
    files = {name: info for name, info in files.items() if name and not name.endswith("/") and info["type"] == "file"}
    if outside := [name for name in files if ".." in name.split("/")]:
        raise InputError(f"{source} holds {outside[0]}, which points out of the folder. Rename or remove it.")
    for path in target.rglob("*"):
        if path.is_file() and path.relative_to(target).as_posix() not in files:
            path.unlink()

    lines = journal.read_text(errors="replace").splitlines() if journal.exists() else []
    latest = {line.partition("\t")[0]: line for line in lines}
    wanted = [
        name
        for name, info in files.items()
        if latest.get(json.dumps(name)) != _journal_line(name, info) or not _is_whole(target / name, info)
    ]
    size, free = sum(files[name]["size"] or 0 for name in wanted), shutil.disk_usage(journal.parent).free
    if size > free:
        raise InputError(
            f"{source} needs {size / 2**30:.1f} GiB in {target}, which has {free / 2**30:.1f} free. "
            "Set XDG_CACHE_HOME to a larger disk, or mount the bucket."
        )
    if wanted:
        logger.info("Copying %d files (%.1f MiB) from %s to %s.", len(wanted), size / 2**20, source, target)

    # To split a download, gcsfs looks its size up by scanning the folder's whole listing.
    options = {"concurrency": 1} if source.text.startswith(("gs:", "gcs:")) else {}

    def download(name: str) -> None:
        store.get_file(f"{root}/{name}", str(target / name), **options)
        if not _is_whole(target / name, files[name]):
            raise ConnectionError("the download broke off")

    def fetch(name: str) -> str:
        try:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            retried(download, name)
        except Exception as error:
            raise _failure(source / name, error) from None
        return name

    fetched = prefetch(fetch, wanted, _DOWNLOADS_AT_ONCE, ahead=_DOWNLOADS_AHEAD)
    with journal.open("a", buffering=1) as file, closing(fetched):
        for name in tqdm(fetched, "Copying", len(wanted), unit="file", leave=False, delay=2):
            file.write("\n" + _journal_line(name, files[name]))


def _is_whole(file: Path, info: dict[str, Any]) -> bool:
    """True if the download is complete. It may be larger than listed, where the store keeps it compressed."""
    return file.is_file() and file.stat().st_size >= (info["size"] or 0)


def _journal_line(name: str, info: dict[str, Any]) -> str:
    return f"{json.dumps(name)}\t{[str(info[key]) for key in _VERSION_KEYS if key in info]}"
