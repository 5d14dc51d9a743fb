"""Check an export's folder, and make it appear whole or not at all."""

import re
import shutil
import signal
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tpu_detection.data.splitting.saved_split import SPLIT_FILE
from tpu_detection.errors import InputError
from tpu_detection.exports.formats import FORMATS
from tpu_detection.exports.manifest import MANIFEST, read_export_manifest
from tpu_detection.storage.atomic_file import atomic_write
from tpu_detection.storage.folder_lock import FolderLock


def check_destination(out: Path, overwrite: bool) -> None:
    earlier = _staging_folder(out) / "old"
    if earlier.is_dir() and not out.exists():  # A kill came between the two renames.
        earlier.replace(out)
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if (ours := _written_names(out)) is None:
        raise InputError(f"{out} exists and is not an export. Give --out a new folder.")
    for path in sorted(out.rglob("*")):
        name = path.relative_to(out).as_posix()
        if (path.is_symlink() or not path.is_dir()) and not re.fullmatch(ours, name):
            raise InputError(
                f"{out} holds {name}, which is no part of its export and would be lost. Move it away, or give --out "
                "a new folder."
            )
    if not overwrite:
        raise InputError(f"{out} already holds an export. Choose another --out, or replace it with --overwrite.")


@contextmanager
def appearing_whole(out: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a new folder that replaces `out` once the block has ended without an error."""
    staging = _staging_folder(out)
    lock = FolderLock(staging / "lock", str(staging))
    try:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, signal.SIGTERM, earlier or signal.SIG_DFL)
            lock.acquire()
            stack.callback(lock.release)
            stack.callback(lambda: shutil.rmtree(staging, ignore_errors=True) if lock.is_held else None)
            for leftover in (staging / "old", *staging.glob("new*")):
                shutil.rmtree(leftover, ignore_errors=True)
            # If the staging folder is removed and another export makes it again, the two still share no file.
            with atomic_write(out, staging / f"new-{uuid.uuid4().hex[:8]}") as draft:
                draft.mkdir()
                yield draft
                lock.confirm()
                check_destination(out, overwrite)  # Minutes have passed.
                if out.exists():
                    out.replace(staging / "old")
    except OSError as error:
        raise InputError(
            f"Cannot write {out}: {error.strerror or error}. Nothing was kept. Free space, or choose another --out."
        ) from error


def _written_names(out: Path) -> str | None:
    """Return a pattern for the files of the export in `out` and Python's caches, or None if it holds no export."""
    try:
        manifest = read_export_manifest(out)
    except InputError:
        return None
    any_size = [manifest.any_size.file, manifest.any_size.runner] if manifest.any_size else []
    listed = map(re.escape, [MANIFEST, SPLIT_FILE, *any_size, *(each.file for each in manifest.files)])
    return "|".join([*listed, FORMATS[manifest.format].other_files, r"(runner/)?__pycache__/[^/]+\.pyc"])


def _staging_folder(out: Path) -> Path:
    """Return where the export is written first. It is visible, since `kill -9` leaves it until the next export."""
    return out.with_name(f"{out.name}.unfinished-export")
