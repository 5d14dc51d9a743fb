"""Find a font that has the letters of a class's name."""

import subprocess
from contextlib import suppress
from functools import cache

from PIL import ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_USUAL = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf")
_UNASSIGNED = "\U0010fffd"
_PROBE_SIZE = 20


def font_for(text: str, size: int) -> Font | None:
    """Return a font that has all the letters of `text`, or None if this machine has none."""
    letters = "".join(sorted({letter for letter in text if not letter.isascii() and not letter.isspace()}))
    name = _font_name(letters)
    return None if name is None else _open(name, size)


def plain_font(size: int) -> Font:
    return _open(_font_name("") or "", size)


@cache
def _font_name(letters: str) -> str | None:
    """Return the name of a font with these letters, where an empty name stands for Pillow's own font."""
    for name in (*_USUAL, "", *_system_fonts(letters)):
        with suppress(OSError):
            font = _open(name, _PROBE_SIZE)
            # A font draws every letter that it lacks as the same box.
            if bytes(font.getmask(_UNASSIGNED)) not in {bytes(font.getmask(letter)) or None for letter in letters}:
                return name
    return None


def _system_fonts(letters: str) -> list[str]:
    query = ":charset=" + " ".join(f"{ord(letter):x}" for letter in letters)
    with suppress(OSError, subprocess.SubprocessError):
        if letters:
            found = subprocess.run(["fc-list", "--format=%{file}\n", query], capture_output=True, text=True, timeout=20)
            return sorted(found.stdout.splitlines(), key=lambda path: ("Regular" not in path, path))
    return []


@cache
def _open(name: str, size: int) -> Font:
    return ImageFont.truetype(name, size) if name else ImageFont.load_default(size)
