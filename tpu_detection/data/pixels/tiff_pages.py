"""Reach a TIFF's page at once. tifffile, Pillow and libtiff each find one by walking past all the others."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import tifffile
from PIL.TiffImagePlugin import STRIPOFFSETS, TILEOFFSETS, ImageFileDirectory_v2

_LAYOUT_TAGS = (256, 257, 258, 259, 262, 266, 274, 277, 278, 279, 284, 292, 293, 317, 320, 322, 323, 325, 338, 339, 347)
_COLOUR_TAGS = (529, 530, 531, 532)
"""These tags are all that decoding a page needs, apart from where its data are."""


def pages_of(path: Path) -> list[int]:
    """Return the numbers of a TIFF's pages, without its thumbnails, overviews and masks. Any other file has one."""
    try:
        return list(_page_offsets(path)) or [0]
    except Exception:  # Reading it names the fault.
        return [0]


def open_page(path: Path, page: int) -> io.BufferedReader:
    """Open a TIFF so that it seems to begin with that page."""
    return io.BufferedReader(_FromPage(path, _page_offsets(path)[page]))


def page_for_pillow(path: Path, page: int) -> io.BufferedReader | io.BytesIO:
    """Open a page for Pillow. A compressed one is copied out, since libtiff would open the whole file again."""
    with tiff_page(path, page) as found:
        # Old JPEG has tables all over the file.
        if found.compression in (tifffile.COMPRESSION.NONE, tifffile.COMPRESSION.OJPEG):
            return open_page(path, page)
        file, is_tiled = found.parent.filehandle, found.is_tiled
        parts = []
        for offset, length in zip(found.dataoffsets, found.databytecounts, strict=True):
            file.seek(offset)
            parts.append(file.read(min(length, file.size)))
        file.seek(0)
        stored = ImageFileDirectory_v2(file.read(16 if found.parent.is_bigtiff else 8))
        file.seek(found.offset)
        stored.load(file)  # type: ignore[arg-type]
    tags = ImageFileDirectory_v2(prefix=stored.prefix)
    tags.update({tag: stored[tag] for tag in (*_LAYOUT_TAGS, *_COLOUR_TAGS) if tag in stored})
    starts = tuple(accumulate(map(len, parts[:-1]), initial=0))
    tags[TILEOFFSETS if is_tiled else STRIPOFFSETS] = starts
    if is_tiled:  # Pillow itself moves only the offsets of strips past the tags.
        end = tags.save(io.BytesIO())
        tags[TILEOFFSETS] = tuple(end + start for start in starts)
    tags.save(alone := io.BytesIO())
    alone.writelines(parts)
    alone.seek(0)
    return alone


class _FromPage(io.FileIO):
    """Reads like the file itself, except that the header points to another first page."""

    def __init__(self, path: Path, offset: int) -> None:
        super().__init__(str(path))
        head = self.read(8)
        width = 8 if b"+" in head[2:4] else 4  # BigTIFF, or not.
        self._head = head[:width] + offset.to_bytes(width, "little" if head.startswith(b"II") else "big")
        self.seek(0)

    def readinto(self, buffer: Any) -> int:
        start, count = self.tell(), super().readinto(buffer) or 0
        changed = self._head[start : start + count]
        memoryview(buffer).cast("B")[: len(changed)] = changed
        return count


def _page_offsets(path: Path) -> dict[int, int]:
    status = path.stat()
    return _walk_pages(path, (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=32)
def _walk_pages(path: Path, stamp: tuple[int, ...]) -> dict[int, int]:
    """Find each page's offset. A page that the file promises but lacks is listed, so reading it names the fault."""
    seen: set[int] = set()
    offsets, following = {}, 0
    with tifffile.TiffFile(path) as file, suppress(tifffile.TiffFileError, struct.error):
        for page in (each.aspage() for each in file.pages):
            if not (page.is_reduced or page.is_mask):
                offsets[len(seen)] = page.offset
            seen.add(page.offset)
            following = _following(file, page.offset)
    return offsets | ({len(seen): following} if following and following not in seen else {})


def _following(file: tifffile.TiffFile, offset: int) -> int:
    """Return the offset of the next page. It stands after this page's tags, and is 0 for the last."""
    layout, handle = file.tiff, file.filehandle
    handle.seek(offset)
    (tags,) = struct.unpack(layout.tagnoformat, handle.read(layout.tagnosize))
    handle.seek(offset + layout.tagnosize + tags * layout.tagsize)
    return int(struct.unpack(layout.offsetformat, handle.read(layout.offsetsize))[0])


@contextmanager
def tiff_page(path: Path, page: int) -> Iterator[tifffile.TiffPage]:
    # For a file of ScanImage, tifffile would list all pages on opening it.
    with (
        open_page(path, page) if page else path.open("rb") as opened,
        tifffile.TiffFile(opened, is_scanimage=False) as file,
    ):
        yield file.pages[0].aspage()
