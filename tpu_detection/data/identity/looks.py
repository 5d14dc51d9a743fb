"""Recognise an image that was resized or saved again, whose digests have changed.

Checkpoints store looks, so a later release must compute the same ones.
"""

import hashlib
from collections.abc import Collection
from functools import cache

import numpy as np

from tpu_detection.core.records import Record
from tpu_detection.data.identity.image_digests import THUMBNAIL_SIDE

_BITS, _MOST_OTHER_BITS = 256, 8
_COLOUR, _COUNT, _CENTRE = slice(32, 35), 35, slice(36, 38)
_MOST_DRIFT = 3
"""How far the mean colour and the objects' centre may differ, out of 255."""


def look_of(record: Record) -> str | None:
    """Return a perceptual hash of 38 bytes, or None if the image is plain or has not been decoded.

    The first 32 say on which side of 256 fixed planes the thumbnail lies. Then come the mean colour, the number of
    objects and their mean centre. No picture can be made from them.
    """
    if record.thumbnail is None or not record.thumbnail.shape.any():
        return None
    corners = np.array([each.box for each in record.annotations] or [(0, 0, 0, 0)]).reshape(-1, 2)
    centre = (255 * corners.mean(0) / (record.width, record.height)).clip(0, 255)
    rest = np.array([*record.thumbnail.colour, len(record.annotations) % 256, *centre]).round().astype(np.uint8)
    return (np.packbits(_planes() @ record.thumbnail.shape > 0).tobytes() + rest.tobytes()).hex()


class Looks:
    def __init__(self, looks: Collection[str]) -> None:
        self._rows = np.frombuffer(bytes.fromhex("".join(looks)), np.uint8).reshape(len(looks), _CENTRE.stop)
        self._signs = _signs(self._rows)

    def shows(self, record: Record) -> bool:
        """True if one of the looks is that image's. If several match, as a fixed camera's do, its objects decide."""
        if not len(self._rows) or (look := look_of(record)) is None:
            return False
        own = np.frombuffer(bytes.fromhex(look), np.uint8)
        drift = np.abs(self._rows[self._signs @ _signs(own) >= _BITS - 2 * _MOST_OTHER_BITS].astype(int) - own)
        alike = drift[drift[:, _COLOUR].max(1) <= _MOST_DRIFT]
        return len(alike) == 1 or bool(((alike[:, _COUNT] == 0) & (alike[:, _CENTRE].max(1) <= _MOST_DRIFT)).any())


def _signs(rows: np.ndarray) -> np.ndarray:
    return np.unpackbits(rows[..., : _BITS // 8], axis=-1).astype(np.float32) * 2 - 1


@cache
def _planes() -> np.ndarray:
    """Draw the planes from a hash, since NumPy's generators may change between its releases."""
    stream = hashlib.shake_256(b"tpu_detection looks").digest(_BITS * THUMBNAIL_SIDE**2)
    return np.frombuffer(stream, np.uint8).reshape(_BITS, -1).astype(np.float32) - 127.5
