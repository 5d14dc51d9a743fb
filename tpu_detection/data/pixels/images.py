"""Image files: their size, whether they are whole, and their upright pixels."""

import base64
import io
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from tpu_detection.core.records import Thumbnail
from tpu_detection.core.sampling import spread
from tpu_detection.data.identity.image_digests import THUMBNAIL_SIDE, file_digest, pixel_digest, thumbnail
from tpu_detection.data.pixels.bands import Pixels, Ranges, check_depth, to_array, to_bytes, to_picture
from tpu_detection.data.pixels.deep_images import deep_size, may_be_deep, read_deep
from tpu_detection.data.pixels.tiff_pages import page_for_pillow, pages_of
from tpu_detection.data.reading.parsing import ascii_value, check_pixels, too_many_pixels
from tpu_detection.data.reading.problems import Fault
from tpu_detection.errors import InputError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff"),
    *(".webp", ".gif", ".avif", ".jp2", ".ppm", ".pgm"),
)
PICTURE_SUFFIX = ".pred.jpg"
"""The suffix of the pictures that `predict` draws, which are never an input."""
SAMPLED_IMAGES = 32
DECODED_IMAGES = 2000
"""A set of up to this many images is decoded whole before it is used."""
Image.init()
# This is not all that Pillow knows, since it reads some formats by running another program.
_FORMATS: list[str] = [
    name for name in ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "JPEG2000", "PPM") if name in Image.OPEN
]
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_MAY_BE_UNCOMPRESSED = ("BMP", "PPM", "TIFF")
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


class ImageInfo(NamedTuple):
    size: tuple[int, int]
    """The (height, width) of the upright image."""
    orientation: int
    """The EXIF tag, 1 to 8."""
    pages: int = 1
    digests: tuple[str, ...] = ()
    thumbnail: Thumbnail | None = None

    def has_size(self, size: tuple[int, int]) -> bool:
        """True if `size` is that of the image, upright or as it is stored."""
        return size == self.size or (self.orientation >= 5 and size == self.size[::-1])


@dataclass(frozen=True)
class ImageReader:
    """Gives images as a model takes them: with its channels, and in 8 bits by its run's ranges."""

    channels: int = 3
    ranges: Ranges | None = None
    checks_depth: bool = False
    """Whether to refuse an image that may be on another scale than `ranges`."""

    def read(self, path: Path, page: int = 0) -> np.ndarray:
        return self.convert(read_stored(path, page, keep_alpha=self.channels not in (1, 3)), str(path))

    def convert(self, pixels: Pixels, name: str) -> np.ndarray:
        """Return [height, width, channels] of uint8."""
        self.check(pixels, name)
        pixels = to_bytes(pixels, self.ranges) if isinstance(pixels, np.ndarray) else pixels
        return to_array(pixels, self.channels, name)

    def check(self, pixels: Pixels, name: str) -> None:
        if self.checks_depth:
            check_depth(pixels, self.ranges, name)


def load_image(path: str | Path, ranges: Ranges | None = None, page: int = 0) -> Image.Image:
    """Return the upright image in RGB, for display."""
    return to_picture(read_stored(Path(path), page), ranges)


def sample_images(paths: Sequence[Path]) -> Iterator[Pixels]:
    """Yield a few evenly spaced images as stored. Bad ones are skipped, and reported when all are read."""
    for path in spread(paths, SAMPLED_IMAGES):
        with suppress(InputError):
            yield read_stored(path)


def check_depths(paths: Sequence[Path], ranges: Ranges | None) -> None:
    """Refuse a set with images that `ranges` do not fit. Bad ones are skipped, and reported when all are read."""

    def is_deep(path: Path) -> bool:
        with suppress(Fault), _decoding():
            return path.suffix.lower() not in (".jpg", ".jpeg") and may_be_deep(path)
        return False

    for path in spread(list(filter(is_deep, paths)), DECODED_IMAGES):
        for pixels in sample_images([path]):
            check_depth(pixels, ranges, str(path))


def read_stored(path: Path, page: int = 0, keep_alpha: bool = False) -> Pixels:
    """Return the upright image: a picture if it has 8 bits and the usual bands, and else an array of its values."""
    try:
        with _decoding():
            if (values := read_deep(path, page, keep_alpha)) is not None:
                return values
        with _decoding(), page_for_pillow(path, page) if page else nullcontext(path) as file, open_image(file) as image:
            return stored_pixels(upright(image, orientation_of(image)), keep_alpha)
    except Fault as fault:
        raise fault.about(path) from None


def stored_pixels(image: Image.Image, keep_alpha: bool) -> Pixels:
    # Pillow's own conversion clips at 255, which turns a 16-bit image white.
    if image.mode.startswith("I") or image.mode == "F" or (keep_alpha and image.mode in ("RGBA", "LA", "CMYK")):
        return np.atleast_3d(np.asarray(image))
    return (image.convert("RGBA") if "transparency" in image.info else image).convert("RGB")


def inspect_image(path: Path, *, decode: bool, with_pixels: bool = False) -> ImageInfo:
    """Check an image file, and return its size and orientation.

    decode: whether to decode it. Otherwise a JPEG or PNG that ends as it should is taken to be whole.
    with_pixels: whether to decode it at full size, for a digest and a thumbnail of its pixels.
    """
    with _decoding():
        if size := deep_size(path):
            with path.open("rb") as file:
                info = ImageInfo(size, 1, len(pages_of(path)), (file_digest(file, size, is_compressed=False),))
            values = read_deep(path, 0, keep_alpha=True) if decode or with_pixels else None
            return _with_pixels(info, values) if with_pixels and values is not None else info
    with open_image(path) as image:
        assert isinstance(image, ImageFile.ImageFile) and image.fp is not None
        if image.format not in _ENDINGS:  # Only those two formats keep all their metadata in front.
            image.fp.seek(0)
        digest = file_digest(image.fp, image.size[::-1], image.format not in _MAY_BE_UNCOMPRESSED)
        orientation, pages = orientation_of(image), len(pages_of(path)) if image.format == "TIFF" else 1
        width, height = image.size
        if decode or with_pixels or not _ends_well(image):
            if not with_pixels:
                image.draft(None, (1, 1))  # A JPEG is read to its end, at an eighth of the size.
            image.load()
            if image.format == "TIFF":
                width, height = image.size
        info = ImageInfo((width, height) if orientation >= 5 else (height, width), orientation, pages, (digest,))
        return _with_pixels(info, stored_pixels(upright(image, orientation), keep_alpha=False)) if with_pixels else info


def _with_pixels(info: ImageInfo, pixels: Pixels) -> ImageInfo:
    return info._replace(digests=(*info.digests, pixel_digest(pixels)), thumbnail=thumbnail(pixels))


def read_thumbnail(path: Path) -> Thumbnail | None:
    """Return the image's thumbnail, or None for a bad image, which is reported when all are read."""
    with suppress(Fault), _decoding():
        if (values := read_deep(path, 0, keep_alpha=False)) is not None:
            return thumbnail(values)
        with open_image(path) as image:
            image.draft(None, (THUMBNAIL_SIDE, THUMBNAIL_SIDE))
            return thumbnail(stored_pixels(image, keep_alpha=False))
    return None


@contextmanager
def open_image(file: Path | BinaryIO) -> Iterator[Image.Image]:
    """Open an image. Any error in decoding it, also inside the block, becomes a Fault."""
    with _decoding():
        if isinstance(file, Path) and file.suffix.lower() == ".json":
            file = _embedded_image(file)
        with _OPENING, warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # limits.PIXELS stands in for it.
            image = Image.open(file, formats=_FORMATS)
        with image:
            check_pixels((image.height, image.width))
            yield image


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (Fault, InputError):
        raise
    except FileNotFoundError:
        raise Fault("The image is missing", "Check the path") from None
    except PermissionError:
        raise Fault("The image may not be read", "Check its permissions") from None
    except Image.DecompressionBombError:
        raise too_many_pixels("") from None
    except MemoryError:
        raise Fault("The image does not fit in this machine's memory", "Scale it down or cut it into tiles") from None
    except UnidentifiedImageError:
        cause = "The file is damaged, or in a format that is not read, such as HEIC, DICOM or raw"
        raise Fault(cause, "Replace or convert it", f"it is none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # The decoders raise many types.
        detail = str(error) or type(error).__name__
        raise Fault("The image is truncated or cannot be decoded", "Replace it", detail) from None


def _embedded_image(path: Path) -> io.BytesIO:
    """Return the image that labelme has embedded in its label file."""
    if not (encoded := ascii_value(path, "imageData")):
        raise Fault("This JSON file holds no image", "Give the images, or their folder")
    return io.BytesIO(base64.b64decode(encoded))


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
    turned.info.clear()  # Otherwise the next reader of the tag would turn it again.
    return turned


def _ends_well(image: ImageFile.ImageFile) -> bool:
    file, ending = image.fp, _ENDINGS.get(image.format or "")
    if file is None or ending is None:
        return False
    file.seek(-len(ending), os.SEEK_END)
    return bool(file.read() == ending)
