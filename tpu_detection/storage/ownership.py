"""Tell the files that we wrote from the user's, by what they hold. Only ours may be replaced."""

import re
from pathlib import Path

from tpu_detection.errors import InputError
from tpu_detection.storage.location import Location

PICTURE_MARK = b"Drawn by tpu-detection"
"""The comment in each JPEG that we draw."""
_PREVIEW_NAME = re.compile(r"(all|train|val|test)_\d\d_.*\.jpg")
_HEAD_BYTES = 2**20


def begins_with(file: Location, signature: bytes) -> bool:
    """True if the start of the file matches the regular expression `signature`."""
    try:
        if file.is_remote:
            head = file.read()[:_HEAD_BYTES]
        elif not file.path.is_file():
            return False
        else:
            with file.path.open("rb") as opened:
                head = opened.read(_HEAD_BYTES)
    except OSError:
        return False
    return re.match(signature, head.replace(b"\r\n", b"\n"), re.DOTALL) is not None


def check_replaceable(file: Location, signature: bytes, way_out: str) -> None:
    """Raise an error if the file has content that does not begin with `signature`, and so is not ours to replace."""
    if file.is_remote:
        has_content = file.name in file.parent.names()
    else:  # A pipe or a device may always be written to.
        has_content = file.path.is_file() and file.path.stat().st_size > 0
    if has_content and not begins_with(file, signature):
        raise InputError(f"{file} exists, and was not written by this command, so it is never overwritten. {way_out}")


def is_our_picture(path: Path) -> bool:
    return begins_with(Location(str(path)), rb"\xff\xd8.{0,64}" + PICTURE_MARK)


def is_preview(folder: Path, name: str) -> bool:
    """True if `check-data --preview` drew this file. It is opened only if it has a preview's name."""
    return _PREVIEW_NAME.fullmatch(name) is not None and is_our_picture(folder / name)
