"""Images with other channels than RGB, as arrays [height, width, channels]."""

from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from tpu_detection.data.reading.parsing import check_pixels
from tpu_detection.errors import InputError

Pixels = Image.Image | np.ndarray
"""A picture, or an array [height, width, channels] of uint8 or of floats in 0..1."""


def to_array(pixels: Pixels, channels: int, name: str = "An image") -> np.ndarray:
    """The image with that many channels. Grey and RGB convert into each other; any other number must match."""
    if isinstance(pixels, Image.Image) and channels in (1, 3):
        mode = "RGB" if channels == 3 else "L"
        pixels = pixels if pixels.mode == mode else pixels.convert(mode)
    array = np.atleast_3d(np.asarray(pixels))
    if (array.shape[2], channels) == (1, 3):
        return array.repeat(3, 2)
    if (array.shape[2], channels) == (3, 1):
        return to_array(to_picture(array), 1)
    if array.shape[2] != channels:
        raise InputError(
            f"{name} has {array.shape[2]} channels, but the model takes {channels}. Give such images, or train with "
            "another model.in_channels."
        )
    return array


def to_picture(pixels: Pixels) -> Image.Image:
    """An RGB picture to draw on: of the first three bands, or of the first alone."""
    if isinstance(pixels, Image.Image):
        return pixels
    return Image.fromarray(to_bytes(pixels[:, :, :3] if pixels.shape[2] >= 3 else pixels[:, :, 0])).convert("RGB")


def to_bytes(values: np.ndarray) -> np.ndarray:
    """Wider integers count as 16 bits. Floats are 0..1, unless one is larger, and then 0..255."""
    if values.dtype == np.uint8:
        return values
    floats = np.nan_to_num(values.astype(np.float32))
    floats *= 1 / 257 if values.dtype.kind in "iu" else 255 if floats.max() <= 1 else 1
    return floats.round().clip(0, 255).astype(np.uint8)


def has_many_bands(path: Path) -> bool:
    try:
        with tifffile.TiffFile(path) as file:
            return file.pages.first.samplesperpixel > 1
    except tifffile.TiffFileError:
        return False


def read_bands(path: Path) -> np.ndarray:
    """All the bands of a TIFF's first page, as uint8."""
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        check_pixels((page.imagelength, page.imagewidth))
        values = page.asarray()
    return to_bytes(np.moveaxis(values, page.axes.index("S"), 2) if "S" in page.axes else values[:, :, None])


def write_bands(path: Path, array: np.ndarray) -> None:
    tifffile.imwrite(path, array, photometric="minisblack", planarconfig="contig")
