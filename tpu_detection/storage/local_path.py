"""Check an argument that names an output on this machine."""

import os
from pathlib import Path

from tpu_detection.errors import InputError
from tpu_detection.storage.location import Location


def local_path(place: str | os.PathLike[str], argument: str) -> Path:
    """Return the path, with `~` expanded. `Path` alone would take a URL or an empty text for a folder."""
    if not os.fspath(place):
        raise InputError(f"`{argument}` is empty. Give a path.")
    if (location := Location.of(place)).is_remote:
        raise InputError(f"`{argument}` is {location}, which is a URL. Give a local path.")
    return location.path
