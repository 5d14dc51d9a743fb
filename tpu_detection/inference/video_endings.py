"""Tell whether a video file ends where it should. FFmpeg stops at a cut as quietly as at the end."""

from pathlib import Path
from typing import BinaryIO

_PACKET_SIZES = (188, 192, 204)
_LAST_BYTES = {"gif": b";", "mjpeg": b"\xff\xd9", "jpeg_pipe": b"\xff\xd9"}
_PADDING = 4096


def is_cut_short(path: Path, container: str) -> bool | None:
    """True if the file is truncated, or None if its format does not tell. `container` is FFmpeg's name for that."""
    size, kind = path.stat().st_size, container.split(",")[0]
    with path.open("rb") as file:
        if kind == "matroska":
            return _matroska_size(file) > size
        if kind in ("mov", "avi"):
            return _end_of_blocks(file, size, is_avi=kind == "avi") > size
        if kind == "mpegts":
            return all(size % packet for packet in _PACKET_SIZES)
        if kind in _LAST_BYTES:
            file.seek(max(size - _PADDING, 0))
            return _LAST_BYTES[kind] not in file.read().rstrip(b"\0\r\n")[-2:]
    return None


def _matroska_size(file: BinaryIO) -> int:
    """Return where the second element, which holds the video, ends. Return 0 for a stream without a length."""
    end = 0
    for _ in range(2):
        file.seek(end + 4)
        field = file.read(8)
        width = 9 - int.from_bytes(field[:1], "big").bit_length()
        unknown = (1 << 7 * width) - 1
        if (length := int.from_bytes(field[:width], "big") & unknown) == unknown:
            return 0
        end += 4 + width + length
    return end


def _end_of_blocks(file: BinaryIO, size: int, is_avi: bool) -> int:
    """Return where the last block that holds or lists frames ends. Cameras append data of their own after it."""
    start = end = 0
    while start + 8 <= size:
        file.seek(start)
        head = file.read(16)
        if is_avi:
            name, length = head[:4], int.from_bytes(head[4:8], "little") + 8
        else:
            name, length = head[4:8], int.from_bytes(head[:4], "big")
            length = int.from_bytes(head[8:], "big") if length == 1 else length
        if length < 8 or (is_avi and (name != b"RIFF" or head[4:8] == b"\xff" * 4)):  # No length is stated.
            break
        start += length
        end = start if name in (b"RIFF", b"mdat", b"moof", b"moov") else end
    return end
