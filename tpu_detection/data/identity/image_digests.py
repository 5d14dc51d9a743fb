"""Digests and thumbnails, by which an image is recognised whatever its name.

Checkpoints store these digests, so a later release must compute the same ones.
"""

import hashlib
import os
from typing import IO

import numpy as np
from PIL import Image

from tpu_detection.core.canvas import Size
from tpu_detection.core.records import Thumbnail
from tpu_detection.data.pixels.bands import Pixels

THUMBNAIL_SIDE = 32
_SAMPLE_BYTES = 1024
_VARIED_BYTES = 200
"""Compressed detail uses nearly all 256 values in a sample. A plain background uses a few."""


def file_digest(file: IO[bytes], size: Size, is_compressed: bool) -> str:
    """Return a digest of the file from its current position, which is past the metadata of a JPEG or PNG.

    A change to a compressed image shifts all that follows it, so its length and two samples stand for the whole.
    That keeps a large set from being read in full before it trains.
    """
    start, end = file.tell(), file.seek(0, os.SEEK_END)
    digest, samples = hashlib.sha256(f"{size[0]} {size[1]} {end - start}".encode()), []
    if is_compressed and end - start > 2 * _SAMPLE_BYTES:
        for place in ((start + end) // 2, end - _SAMPLE_BYTES):
            file.seek(place)
            samples.append(file.read(_SAMPLE_BYTES))
    if samples and all(len(set(sample)) >= _VARIED_BYTES for sample in samples):
        digest.update(b"".join(samples))
    else:
        file.seek(start)
        while block := file.read(2**20):
            digest.update(block)
    return _shortened(digest.hexdigest())


def pixel_digest(pixels: Pixels) -> str:
    """Return a digest that is the same in any lossless format, and for a torch Dataset's item of the image."""
    values = np.ascontiguousarray(pixels)
    digest = hashlib.sha256(f"{values.dtype} {values.shape}".encode())
    digest.update(values.data)
    return _shortened(digest.hexdigest())


def name_digest(name: str) -> str:
    """Return a digest of a name, for the runs of earlier releases, which stored only their images' names."""
    return _shortened(hashlib.sha256(b"name " + name.encode(errors="replace")).hexdigest())


def thumbnail(pixels: Pixels) -> Thumbnail:
    if isinstance(pixels, np.ndarray):
        is_rgb = pixels.dtype == np.uint8 and pixels.shape[2] == 3
        pixels = Image.fromarray(pixels if is_rgb else np.nan_to_num(pixels.mean(2, np.float32)))
    small = pixels.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BOX)
    colour = np.asarray(small).mean((0, 1)).tolist() if small.mode == "RGB" else [0, 0, 0]
    values = np.asarray(small.convert("F"), np.float64).ravel()
    values = values - values.mean()
    length = float(np.linalg.norm(values))
    return Thumbnail((values / length if length > 1e-3 else 0 * values).astype(np.float32), tuple(colour))


def _shortened(digest: str) -> str:
    """Keep 64 bits. Among sets of a million images, one in thirty million then has a collision."""
    return digest[:16]
