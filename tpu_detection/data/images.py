"""Image files: their size, whether they are whole, and their upright RGB pixels."""

import base64
import io
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from tpu_detection.data.bands import Pixels, has_many_bands, read_bands, to_array, to_bytes, to_picture
from tpu_detection.data.reading.parsing import check_pixels, read_json, too_many_pixels
from tpu_detection.data.reading.problems import Fault, Problems
from tpu_detection.errors import InputError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff"),
    *(".webp", ".gif", ".avif", ".jp2", ".ppm", ".pgm"),
)
Image.init()
# Not all that Pillow knows: it reads some formats by running another program.
_FORMATS: list[str] = [
    name for name in ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "JPEG2000", "PPM") if name in Image.OPEN
]
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_OPENING = threading.Lock()
"""Warning filters belong to the process, so only one thread may change them at a time."""
_BANDS = "tpu_detection.bands"
"""Set in `info` of a picture that stands for a TIFF with more bands than Pillow reads."""


class ImageInfo(NamedTuple):
    size: tuple[int, int]
    """(height, width) when upright."""
    orientation: int
    """The EXIF tag, 1 to 8."""


def load_image(path: str | Path) -> Image.Image:
    """The upright RGB image. 16 bits are scaled to 8, and alpha is dropped."""
    try:
        with open_image(Path(path)) as image:
            orientation = orientation_of(image)
            return upright(_to_rgb(image), orientation)
    except Fault as fault:
        raise fault.about(Path(path)) from None


def load_pixels(path: str | Path, channels: int = 3) -> Pixels:
    """An image for a model with that many channels: RGB for 1 or 3, and otherwise all the bands of the file."""
    if channels in (1, 3):
        if bands := (image := load_image(path)).info.get(_BANDS):
            raise InputError(
                f"{path} has {bands} bands, but the model takes {channels}. Set model.in_channels to {bands}."
            )
        return image
    try:
        with open_image(Path(path)) as image:
            is_tiff = image.format == "TIFF" or _BANDS in image.info
            pixels = read_bands(Path(path)) if is_tiff else upright(image, orientation_of(image))
            return to_array(pixels, channels, str(path))
    except Fault as fault:
        raise fault.about(Path(path)) from None


def inspect_image(path: Path, *, decode: bool) -> ImageInfo:
    """Without `decode`, a JPEG or PNG that ends as it should is taken to be whole."""
    with open_image(path) as image:
        orientation = orientation_of(image)
        width, height = image.size
        if decode or not _ends_well(path, image.format):
            image.draft(None, (1, 1))  # A JPEG is read to its end, at an eighth of the size.
            image.load()
            if image.format == "TIFF":
                width, height = image.size
    return ImageInfo((width, height) if orientation >= 5 else (height, width), orientation)


@contextmanager
def open_image(file: Path | io.BytesIO) -> Iterator[Image.Image]:
    """Whatever goes wrong in decoding, also inside the block, becomes a Fault."""
    cause, remedy = "The image is truncated or cannot be decoded", "Replace it"
    try:
        if isinstance(file, Path) and file.suffix.lower() == ".json":
            file = _embedded_image(file)
        with _open(file) as image:
            check_pixels((image.height, image.width))
            yield image
    except (Fault, InputError):
        raise
    except FileNotFoundError:
        raise Fault("The image is missing", "Check the path") from None
    except Image.DecompressionBombError:
        raise too_many_pixels("") from None
    except UnidentifiedImageError:
        raise Fault(cause, remedy, f"it is none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many types.
        raise Fault(cause, remedy, str(error) or type(error).__name__) from None


def _open(file: Path | io.BytesIO) -> Image.Image:
    try:
        with _OPENING, warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # limits.PIXELS stands in for it.
            return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        if not (isinstance(file, Path) and has_many_bands(file)):
            raise
    bands = read_bands(file)
    picture = to_picture(bands)
    picture.info[_BANDS] = bands.shape[2]
    return picture


def _embedded_image(path: Path) -> io.BytesIO:
    """labelme can hold the image inside its labels."""
    document = read_json(path, Problems())
    if not isinstance(document, dict) or not document.get("imageData"):
        raise Fault("This JSON file holds no image", "Give the images, or their folder")
    return io.BytesIO(base64.b64decode(document["imageData"]))


def orientation_of(image: Image.Image) -> int:
    # Pillow turns a TIFF itself, and would decode a whole PNG to look for a tag.
    if image.format == "TIFF" or "exif" not in image.info:
        return 1
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Viewers show an image with damaged EXIF as it is stored.
        return 1
    return int(orientation) if orientation in _UPRIGHT else 1


def upright(image: Image.Image, orientation: int) -> Image.Image:
    if orientation == 1:
        return image
    turned = image.transpose(_UPRIGHT[orientation])
    turned.info.clear()  # Or the next reader of the tag would turn it again.
    return turned


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips at 255, which turns a 16-bit image white.
        image = Image.fromarray(to_bytes(np.asarray(image)))
    elif "transparency" in image.info:
        image = image.convert("RGBA")
    return image.convert("RGB")


def _ends_well(path: Path, image_format: str | None) -> bool:
    if image_format not in _ENDINGS:
        return False
    ending = _ENDINGS[image_format]
    with open(path, "rb", buffering=0) as file:
        file.seek(-len(ending), os.SEEK_END)
        return file.read() == ending
