"""Turn whatever `predict` is given into single images: files, pages of a TIFF, frames of a video, arrays."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from tpu_detection.data.pixels.bands import Pixels
from tpu_detection.data.pixels.images import read_stored, stored_pixels
from tpu_detection.data.pixels.tiff_pages import pages_of
from tpu_detection.errors import InputError
from tpu_detection.inference.image_files import find_images
from tpu_detection.inference.video import is_video, read_video

OnError = Callable[[str, InputError], None]
"""A function that is called with an input's name and what is wrong with it."""


class Frame(NamedTuple):
    path: Path | None
    pixels: Pixels | None = None
    """The image, or None for a file, which is read when it is needed."""
    number: int | None = None
    seconds: float | None = None

    @property
    def name(self) -> str:
        return str(self.path or "an image") + ("" if self.number is None else f", frame {self.number}")

    def stored(self, keep_alpha: bool = False) -> Pixels:
        if isinstance(self.pixels, Image.Image):
            return stored_pixels(ImageOps.exif_transpose(self.pixels), keep_alpha)
        if self.pixels is not None:
            return self.pixels
        assert self.path is not None
        return read_stored(self.path, self.number or 0, keep_alpha)


def frames_of(inputs: Any, on_error: OnError) -> Iterator[Frame]:
    """Yield the images one by one, so `inputs` may be an endless generator."""
    if isinstance(inputs, Frame):
        yield inputs
    elif isinstance(inputs, str | os.PathLike):
        paths, faults = find_images([os.fspath(inputs)])
        for name, message in faults.items():
            on_error(name, InputError(message))
        for path in paths:
            try:
                if is_video(path):
                    for number, (pixels, seconds) in enumerate(read_video(path)):
                        yield Frame(path, pixels, number, seconds)
                else:
                    yield from still_frames(path)
            except InputError as error:
                on_error(str(path), error)
    elif isinstance(inputs, Image.Image):
        yield Frame(None, inputs)
    elif isinstance(inputs, np.ndarray | Tensor):
        yield from (Frame(None, _as_array(each)) for each in (inputs if inputs.ndim == 4 else [inputs]))
    elif isinstance(inputs, Iterable) and not isinstance(inputs, bytes | dict):
        for each in inputs:
            yield from frames_of(each, on_error)
    else:
        raise InputError(f"An image is of the type {type(inputs).__name__}. Pass paths, PIL images, arrays or tensors.")


def still_frames(path: Path) -> Iterator[Frame]:
    pages = pages_of(path)
    return (Frame(path, number=page if len(pages) > 1 else None) for page in pages)


def _as_array(image: np.ndarray | Tensor) -> np.ndarray:
    """Copy the image to an array [h, w, channels], since a camera's loop may reuse its own."""
    if isinstance(image, Tensor):
        if image.dim() != 3 or 0 in image.shape or image.shape[2] <= 4 < image.shape[0]:
            raise InputError(f"A tensor has shape {list(image.shape)}. Pass [channels, height, width], or a batch.")
        image = (image.float() if image.is_floating_point() else image).detach().cpu().permute(1, 2, 0).numpy()
    elif image.ndim not in (2, 3) or 0 in image.shape or (image.ndim == 3 and image.shape[0] <= 4 < image.shape[2]):
        raise InputError(f"An array has shape {list(image.shape)}. Pass [height, width, channels], or a list of them.")
    if image.dtype.kind not in "iuf" or (image.dtype == np.int64 and image.max() <= 255):
        raise InputError(f"An image is of {image.dtype}. Pass uint8 in 0..255, or floats in 0..1.")
    return np.atleast_3d(np.array(image))
