"""Keep small tiles at the scale of training, where resizing them to the model's size would enlarge their objects."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from tpu_detection.core import rle
from tpu_detection.core.canvas import Size
from tpu_detection.core.records import Detection
from tpu_detection.core.scale import Scale, resize_factor
from tpu_detection.core.specs import InputSpec
from tpu_detection.data.pixels.bands import Pixels
from tpu_detection.inference.batching import Key, Predicts

_TOLERANCE = 1.1


class LimitedEnlargement:
    """This pads a small tile at the bottom and right. That works in any runtime, even one that resizes by itself."""

    def __init__(self, predictor: Predicts, inputs: InputSpec, scale: Scale) -> None:
        self._predictor, self._inputs, self._scale = predictor, inputs, scale

    def predict(self, items: Iterable[tuple[Key, Pixels]]) -> Iterator[tuple[Key, list[Detection]]]:
        tiles = ((key, np.asarray(image)) for key, image in items)
        padded = (((key, (tile.shape[0], tile.shape[1])), self._padded(tile)) for key, tile in tiles)
        for (key, size), detections in self._predictor.predict(padded):
            yield key, [_cut(each, size) for each in detections if each.box[0] < size[1] and each.box[1] < size[0]]

    def _padded(self, tile: np.ndarray) -> np.ndarray:
        height, width, channels = tile.shape
        factor = resize_factor((height, width), self._inputs)
        if factor <= _TOLERANCE * self._scale.greatest:
            return tile
        growth = factor / self._scale.usual
        padded = np.empty((round(height * growth), round(width * growth), channels), tile.dtype)
        # The mean colour is what a canvas is padded with.
        padded[:] = np.array(self._inputs.mean).clip(0, 1) * (255 if tile.dtype == np.uint8 else 1)
        padded[:height, :width] = tile
        return padded


def _cut(detection: Detection, size: Size) -> Detection:
    (left, top, right, bottom), mask = detection.box, detection.mask
    if mask is not None:
        crop = rle.crop_of(mask)
        inside = crop.pixels[: max(size[0] - crop.top, 0), : max(size[1] - crop.left, 0)]
        mask = rle.from_crop(inside, crop.left, crop.top, *size)
    return replace(detection, box=(left, top, min(right, size[1]), min(bottom, size[0])), mask=mask)
