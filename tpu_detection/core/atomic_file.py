"""Write an output file whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from tpu_detection.errors import InputError


@contextmanager
def replacing(path: str | Path) -> Iterator[TextIO]:
    """A text file that takes the place of `path` once the block has ended without an error."""
    path = Path(path)
    partial = path.parent / f".{path.name}.{os.getpid()}.partial"
    try:
        # Renaming would replace a link, a pipe or /dev/stdout itself, so those are written through.
        in_place = path.is_symlink() or (path.exists() and not path.is_file())
        path.parent.mkdir(parents=True, exist_ok=True)
        # File names that are not valid Unicode are escaped rather than fatal.
        with (path if in_place else partial).open("w", encoding="utf-8", errors="backslashreplace") as file:
            yield file
        if not in_place:
            partial.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from error
    finally:
        with suppress(OSError):
            partial.unlink()
