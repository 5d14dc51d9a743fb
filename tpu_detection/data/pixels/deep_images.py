"""Files that Pillow cannot read, or only by cutting them to 8 bits: TIFFs with many bands, and 16-bit colour."""

from pathlib import Path

import imagecodecs
import numpy as np
import tifffile

from tpu_detection.data.pixels.tiff_pages import tiff_page
from tpu_detection.data.reading.parsing import check_pixels

_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG = b"\x89PNG"
_ALPHAS = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(26)


def deep_size(path: Path, page: int = 0) -> tuple[int, int] | None:
    """Return the (height, width) of a TIFF that `read_deep` has to read, and None for any other file."""
    if not _head(path).startswith(_TIFF):
        return None
    with tiff_page(path, page) as found:
        bands = found.samplesperpixel - sum(each in _ALPHAS for each in found.extrasamples)
        is_plain = found.bitspersample <= 8 and found.sampleformat == tifffile.SAMPLEFORMAT.UINT
        has_extra_bands = any(each not in _ALPHAS for each in found.extrasamples) or (
            bands > 1 and found.photometric == tifffile.PHOTOMETRIC.MINISBLACK
        )
        # Pillow reads one deep band whole, and also follows its orientation tag.
        is_turned = found.samplesperpixel == 1 and found.tags.valueof("Orientation", 1) != 1
        if (is_plain and not has_extra_bands) or is_turned:
            return None
        check_pixels(size := (found.imagelength, found.imagewidth), found.samplesperpixel * found.imagedepth)
        return size


def may_be_deep(path: Path) -> bool:
    """False if the header shows that the image has 8 bits. Nothing more is read."""
    if (head := _head(path)).startswith(_TIFF):
        with tiff_page(path, 0) as found:
            return found.dtype not in (np.uint8, np.bool_)
    is_grey_ppm_or_jpeg_2000 = head.startswith((b"P2", b"P5", b"Pf", b"\0\0\0\x0cjP", b"\xff\x4f"))
    return is_grey_ppm_or_jpeg_2000 or (head.startswith(_PNG) and head[24:25] == b"\x10")


def read_deep(path: Path, page: int, keep_alpha: bool) -> np.ndarray | None:
    """Return [height, width, bands] as stored, or None for a file that Pillow reads without loss."""
    head = _head(path)
    if head.startswith(_PNG) and head[24:25] == b"\x10" and head[25:] != b"\0":  # 16 bits, and not plain grey.
        check_pixels((int.from_bytes(head[20:24], "big"), int.from_bytes(head[16:20], "big")))
        values = imagecodecs.png_decode(path.read_bytes())
        return values if keep_alpha or values.shape[2] == 3 else values[:, :, :-1]
    if deep_size(path, page) is None:
        return None
    with tiff_page(path, page) as found:
        values = found.asarray()
    values = np.moveaxis(values, found.axes.index("S"), 2) if "S" in found.axes else values[:, :, None]
    return values[:, :, :-1] if found.extrasamples and found.extrasamples[-1] in _ALPHAS and not keep_alpha else values


def write_bands(path: Path, array: np.ndarray) -> None:
    planes = {"planarconfig": "contig"} if array.shape[2] > 1 else {}
    tifffile.imwrite(path, array if planes else array[:, :, 0], photometric="minisblack", **planes)  # type: ignore[arg-type]
