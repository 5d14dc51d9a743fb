"""Copy a data set from an object store to the local disk, where the readers and the loader are fast."""

import json
import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from filelock import FileLock
from tqdm import tqdm

from tpu_detection.core.storage import Location, cache_folder, retried
from tpu_detection.credentials import cause_of
from tpu_detection.errors import InputError

logger = logging.getLogger(__name__)

_DOWNLOADS_AT_ONCE = 32
# What the stores call the facts that change with a file's content.
_VERSION_KEYS = ("size", "generation", "etag", "ETag", "mtime", "LastModified", "updated", "created", "modify")


def local_copy(place: str | os.PathLike[str]) -> Path:
    """A local path is returned as it is. Of a URL, only what changed since the last call is fetched."""
    source = Location.of(place)
    if not source.is_remote:
        return source.path
    try:
        return _copy_with_images(source)
    except FileNotFoundError:
        raise InputError(f"There is no {source}. Check the bucket and the path.") from None
    except InputError:
        raise
    except Exception as error:  # Each store's client has error classes of its own.
        cause = cause_of(error, source.text)
        raise InputError(f"Cannot copy {source}: {cause}. Check your access, and run again to go on.") from None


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
    """journal: a line for each finished download, so that a stopped copy goes on where it was."""
    store, root = source.in_store()
    files = {key[len(root) :].lstrip("/"): info for key, info in retried(store.find, root, detail=True).items()}
    files = {name: info for name, info in files.items() if name and not name.endswith("/") and info["type"] == "file"}
    if outside := [name for name in files if ".." in name.split("/")]:
        raise InputError(f"{source} holds {outside[0]}, which points out of the folder. Rename or remove it.")
    for path in target.rglob("*"):
        if path.is_file() and path.relative_to(target).as_posix() not in files:
            path.unlink()

    lines = journal.read_text().splitlines() if journal.exists() else []
    latest = {line.partition("\t")[0]: line for line in lines}
    wanted = [
        name
        for name, info in files.items()
        if latest.get(json.dumps(name)) != _journal_line(name, info) or not (target / name).is_file()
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

    def fetch(name: str) -> str:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        retried(store.get_file, f"{root}/{name}", str(target / name), **options)
        return name

    pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
    try:
        with journal.open("a", buffering=1) as file:
            for name in tqdm(pool.map(fetch, wanted), "Copying", len(wanted), unit="file", leave=False, delay=2):
                file.write("\n" + _journal_line(name, files[name]))
    finally:
        pool.shutdown(cancel_futures=True)


def _journal_line(name: str, info: dict[str, Any]) -> str:
    return f"{json.dumps(name)}\t{[str(info[key]) for key in _VERSION_KEYS if key in info]}"
