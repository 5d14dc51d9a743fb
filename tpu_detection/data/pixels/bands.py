"""Convert pixels of any depth and any number of bands to 8-bit arrays of [height, width, channels]."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import numpy as np
from PIL import Image

from tpu_detection.errors import InputError

Pixels = Image.Image | np.ndarray
"""A picture, or an array [height, width, channels]."""
Kind = Literal["integer", "float"]
Ranges = Mapping[Kind, Sequence[tuple[float, float]]]
"""The values that become black and white in images that are not of 8 bits: one pair, or one for each band."""

_SAMPLED_SIDE = 256
_TAILS = (0.1, 99.9)
_NO_DATA = (-9999, -32768, 65535)
_USUAL_RANGES = {"integer": {65535: 1 / 4}, "float": {1: 1 / 20, 255: 1 / 4}}
"""The white level of each usual range, and the share of it that data must span to be left unscaled."""
_WHITES = {"integer": (255, 1023, 4095, 16383, 65535), "float": (1, 255, 4095, 65535)}
"""The white levels that cameras and programs use."""
_FAR_SMALLER = 8


class UnknownDepth(InputError):
    """The image is sound, but it is not known which of its values is white."""


def to_array(pixels: Pixels, channels: int, name: str = "An image") -> np.ndarray:
    """Return the image with that many channels. Grey and RGB convert into each other; any other number must match."""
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
            f"model.in_channels set to {array.shape[2]}."
        )
    return array


def to_picture(pixels: Pixels, ranges: Ranges | None = None) -> Image.Image:
    """Return an RGB picture to draw on, made of the first three bands or of the first alone."""
    if isinstance(pixels, Image.Image):
        return pixels.convert("RGB")
    values = to_bytes(pixels, ranges)
    return Image.fromarray(values[:, :, :3] if values.shape[2] >= 3 else values[:, :, 0]).convert("RGB")


def to_bytes(values: np.ndarray, ranges: Ranges | None = None) -> np.ndarray:
    return values if values.dtype == np.uint8 else (to_unit(values, ranges) * 255).round().astype(np.uint8)


def to_unit(values: np.ndarray, ranges: Ranges | None = None) -> np.ndarray:
    """Scale to floats in 0..1. Without a range for their kind, integers count as 16 bits, floats as 0..1 or 0..255."""
    pairs = (ranges or {}).get(kind_of(values)) or [(0, _usual_white(values))]
    if len(pairs) not in (1, values.shape[2]):
        raise InputError(f"An image has {values.shape[2]} bands, and data.pixel_range is for {len(pairs)}.")
    low, high = np.array(pairs, np.float32).T
    return np.nan_to_num((values.astype(np.float32).clip(low, high) - low) / (high - low), copy=False)


def check_depth(pixels: Pixels, ranges: Ranges | None, name: str) -> None:
    """Refuse an image that would come out nearly black or white, and that may just as well be on another scale."""
    if not isinstance(pixels, np.ndarray) or pixels.dtype == np.uint8:
        return
    kind, values = kind_of(pixels), _measured(sample_of(pixels).astype(np.float64))
    if not len(values) or values.min() == values.max():  # It is blank on any scale.
        return
    low, middle, high = np.percentile(values, (_TAILS[0], 50, _TAILS[1]), method="nearest")
    low, high = (low, high) if low < high else (values.min(), values.max())
    own_white = next((white for white in _WHITES[kind] if high <= white), high)
    if pairs := (ranges or {}).get(kind):
        black, white, source = np.min(pairs), np.max(pairs), "the range of the training images"
        # A dark frame is blank too, but it does not fill a smaller scale of its own.
        is_smaller = low >= 0 and own_white / 2 < high and own_white <= white / _FAR_SMALLER
        fits = not is_smaller and 2 * black - white <= middle <= 2 * white - black
    else:
        black, white, source = 0, _usual_white(pixels), "16 bits" if kind == "integer" else "the usual range of floats"
        fits = low >= -0.25 * white and (white == 1 or white / 4 < high <= 1.25 * white)
    if not fits:
        own = (0, own_white) if low >= 0 and own_white != white else (low, high)
        raise UnknownDepth(
            f"{name} spans {low:g} to {high:g}. Black and white may be {black:g} and {white:g}, as in "
            f"{source}, which leaves little of it to see, or {own[0]:g} and {own[1]:g}. Say which, with --pixel-range "
            f"{black:g} {white:g} or --pixel-range {own[0]:g} {own[1]:g} (in Python `pixel_range`, and for training "
            "data.pixel_range). One range holds for all images of over 8 bits, so bring those to one scale."
        )


def _usual_white(values: np.ndarray) -> int:
    if kind_of(values) == "integer":
        return 65535
    return 1 if np.percentile(np.nan_to_num(sample_of(values)), _TAILS[1]) <= 2 else 255


def _measured(values: np.ndarray) -> np.ndarray:
    """Return the values as a flat array, without those that mean "no data"."""
    return values[(np.abs(values) < 1e30) & ~np.isin(values, _NO_DATA)]


def kind_of(values: np.ndarray) -> Kind:
    return "float" if values.dtype.kind == "f" else "integer"


def sample_of(values: np.ndarray) -> np.ndarray:
    """Return a sample of [pixels, channels] from all over the image."""
    rows, columns = (max(side // _SAMPLED_SIDE, 1) for side in values.shape[:2])
    return values[::rows, ::columns].reshape(-1, values.shape[2]).copy()


def choose_ranges(images: Iterable[Pixels], is_binding: bool = False) -> dict[Kind, tuple[tuple[float, float], ...]]:
    """Choose ranges that keep the contrast of these images. Up to three bands share one, which keeps their colour.

    is_binding: whether a run will train with them, so that images on another scale must be refused.
    """
    samples: dict[Kind, list[np.ndarray]] = {}
    for image in images:
        if isinstance(image, np.ndarray) and image.dtype != np.uint8:
            samples.setdefault(kind_of(image), []).append(sample_of(image))
    ranges: dict[Kind, tuple[tuple[float, float], ...]] = {}
    for kind, own in samples.items():
        counts = {each.shape[1] for each in own}
        is_shared = len(counts) > 1 or max(counts) <= 3
        bands = [np.concatenate([each.ravel() for each in own])] if is_shared else np.concatenate(own).T
        ranges[kind] = tuple(_range_of(band.astype(np.float64), kind) for band in bands)
        for each in own if is_binding else ():
            check_depth(each[:, None], ranges, "A sampled image")
    return ranges


def _range_of(values: np.ndarray, kind: Kind) -> tuple[float, float]:
    values = _measured(values)
    if not len(values) or values.min() == values.max():
        whites = [white for white in _USUAL_RANGES[kind] if white >= values.max(initial=0)]
        return (0.0, float(whites[0])) if whites else (0.0, float(values[0]))
    low, high = np.percentile(values, _TAILS)
    low, high = (low, high) if low < high else (values.min(), values.max())
    span = high - low
    for white, share in _USUAL_RANGES[kind].items():
        if low >= -0.1 * white and high <= 1.25 * white and span >= share * white:
            return 0.0, float(white)
    # Small bright objects lie in the tails, but a stray value must not flatten the rest.
    return float(max(values.min(), low - span)), float(min(values.max(), high + span))
