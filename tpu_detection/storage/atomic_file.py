"""Write an output file whole or not at all."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from tpu_detection.errors import InputError


@contextmanager
def replacing(path: str | Path) -> Iterator[TextIO]:
    """A text file that takes the place of `path` once the block has ended without an error."""
    # File names that are not valid Unicode are escaped rather than fatal.
    with stand_in(Path(path)) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
        yield file


@contextmanager
def stand_in(path: Path) -> Iterator[Path]:
    """Where to write what takes the place of `path` once the block has ended without an error."""
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        # Renaming would replace a link, a pipe or /dev/stdout itself, so those are written through.
        in_place = path.is_symlink() or (path.exists() and not path.is_file())
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path if in_place else partial
        if not in_place:
            partial.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from error
    finally:
        with suppress(OSError):
            partial.unlink()
