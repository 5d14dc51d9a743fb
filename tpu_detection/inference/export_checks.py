"""Compare an export, in its own runtime, with the checkpoint that it came from."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from tpu_detection.core.canvas import Size
from tpu_detection.data.pixels.bands import Pixels
from tpu_detection.errors import InputError
from tpu_detection.exports.agreement import EXACT, ROUGH, count_matches
from tpu_detection.inference.batching import PaddedPredictor, Predicts
from tpu_detection.inference.step import InferenceStep
from tpu_detection.models.detector import Detector
from tpu_detection.runtime.device import open_device

Layout = Callable[[Size], tuple[Size, Size]]
"""Gives an image's resized size and its canvas."""

_LEAST_EXACT_SHARE = 0.8
"""Rounding may reorder near ties, and NMS then keeps other boxes. A faulty export matches next to none."""
_CONFIDENT, _LEAST_CONFIDENT, _LEAST_ROUGH_SHARE = 0.7, 5, 0.6
_BEST_GUESSES, _LEAST_GUESSED_SHARE = 20, 0.25
"""Weak scores lie close together, so int8 rightly keeps other boxes. A faulty export still matches next to none."""


class Reference:
    """This holds the checkpoint's detections at a threshold of 0, so that there are some whatever the images show."""

    def __init__(self, model: Detector, layout: Layout, images: Sequence[Pixels], sizes: Sequence[Size]) -> None:
        """Run the model on `images`, and on a generated picture of each of `sizes`."""
        self._images = list(images) + [_blotches(size, model.inputs.channels) for size in sizes]
        predictor = PaddedPredictor(InferenceStep(model, open_device("cpu", "fp32")), layout, model.inputs)
        self._expected = dict(predictor.predict(enumerate(self._images)))

    def require_same(self, predictor: Predicts) -> dict[str, int]:
        found = dict(predictor.predict(enumerate(self._images)))
        total = sum(map(len, self._expected.values()))
        if total == 0:
            raise InputError(
                "The checkpoint proposes no box, so its export cannot be checked. Give --data of its kind."
            )
        counts = [count_matches(expected, found[key], EXACT) for key, expected in self._expected.items()]
        # An image on which nothing matches points to a fault in one canvas's file.
        has_miss = any(expected and not count for expected, count in zip(self._expected.values(), counts, strict=True))
        if (matched := sum(counts)) < _LEAST_EXACT_SHARE * total or has_miss:
            raise InputError(
                f"The export gives only {matched} of the checkpoint's {total} detections, so it was not "
                "kept. Try another --format, and please report this with the output of `tpu-detection doctor`."
            )
        return {"images": len(self._images), "detections": total, "matched": matched}

    def require_similar(self, predictor: Predicts) -> dict[str, int]:
        """Check an int8 export loosely, on the confident detections, or on the best ones if few are confident."""
        scores = sorted((each.score for found in self._expected.values() for each in found), reverse=True)
        confident = sum(score >= _CONFIDENT for score in scores)
        is_sure = confident >= _LEAST_CONFIDENT
        least = _CONFIDENT if is_sure else scores[:_BEST_GUESSES][-1]
        best = {key: [each for each in found if each.score >= least] for key, found in self._expected.items()}
        found = dict(predictor.predict(enumerate(self._images)))
        total = sum(map(len, best.values()))
        matched = sum(count_matches(expected, found[key], ROUGH) for key, expected in best.items())
        if matched < (_LEAST_ROUGH_SHARE if is_sure else _LEAST_GUESSED_SHARE) * total:
            raise InputError(
                f"In int8 the model finds only {matched} of the checkpoint's {total} best detections, so the export "
                "was not kept. Give --data like the images that it will see, train longer, or use a ResNet backbone."
            )
        return {"confident_detections": confident, "compared_in_int8": total, "matched_in_int8": matched}


def sizes_for_each_canvas(layout: Layout, max_size: int) -> list[Size]:
    """Return an image size for each canvas that `layout` uses. They are odd, and large enough to be shrunk."""
    long = max_size * 3 // 2 | 1
    shorts = range(long, long // 5, -2)
    return list({layout(size)[1]: size for short in shorts for size in ((long, short), (short, long))}.values())


def _blotches(size: Size, channels: int) -> np.ndarray:
    """Make a random picture. It has no flat part, where scores would tie."""
    cells = [max(side // 16, 2) for side in size]
    coarse = np.random.default_rng(0).integers(256, size=(*cells, channels), dtype=np.uint8)
    bands = (Image.fromarray(band) for band in coarse.transpose(2, 0, 1))
    return np.dstack([np.asarray(band.resize(size[::-1], Image.Resampling.BICUBIC)) for band in bands])
