"""Write a file or a folder so that it appears whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TextIO

from tpu_detection.errors import InputError


@contextmanager
def atomic_write(path: Path, draft: Path, *, sync: bool = False) -> Iterator[Path]:
    """Let the block create the file or folder `draft`, and rename that to `path` unless the block fails.

    sync: flush the file and its new name to the disk, so that they survive a power cut.
    """
    _discard(draft)  # A killed process may have left it.
    try:
        yield draft
        if sync:
            _sync(draft, os.O_RDWR)
        draft.replace(path)
        if sync:
            with suppress(OSError):  # Windows and some mounted stores cannot flush a folder.
                _sync(path.parent, os.O_RDONLY)
    finally:
        _discard(draft)


@contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """Yield the path at which to write a file that the user asked for. It replaces `path` when the block ends."""
    try:
        # Renaming would replace a link, a pipe or /dev/stdout itself, so those are written through.
        in_place = path.is_symlink() or (path.exists() and not path.is_file())
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.parent / f".{uuid.uuid4().hex}.partial"
        with nullcontext(path) if in_place else atomic_write(path, draft) as file:
            yield file
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from error


@contextmanager
def replacing(path: str | Path) -> Iterator[TextIO]:
    """Open an `output_file` for text. File names in it that are not valid Unicode are escaped."""
    with output_file(Path(path)) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        yield file


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _discard(draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    with suppress(OSError):
        draft.unlink()
