"""Compare an export, in its own runtime, with the checkpoint that it came from."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from PIL import Image

from tpu_detection.core.canvas import Size
from tpu_detection.data.pixels.bands import Pixels
from tpu_detection.errors import InputError
from tpu_detection.exports.agreement import EXACT, ROUGH, count_matches
from tpu_detection.exports.manifest import ExportManifest
from tpu_detection.inference.batching import PaddedPredictor, Predicts
from tpu_detection.inference.exported import export_layout
from tpu_detection.inference.step import InferenceStep
from tpu_detection.models.detector import Detector
from tpu_detection.runtime.device import open_device

_LEAST_EXACT_SHARE = 0.8
"""Rounding may reorder near ties, and NMS then keeps other boxes. A faulty export matches next to none."""
_CONFIDENT, _LEAST_CONFIDENT, _LEAST_ROUGH_SHARE = 0.7, 5, 0.6
_BEST_GUESSES, _LEAST_GUESSED_SHARE = 20, 0.25
"""Weak scores lie close together, so int8 rightly keeps other boxes. A faulty export still matches next to none."""


class Reference:
    """This holds the checkpoint's detections at a threshold of 0, so that there are some whatever the images show."""

    def __init__(self, model: Detector, manifest: ExportManifest, images: Sequence[Pixels]) -> None:
        channels = manifest.inputs.channels
        self._images = list(images) + [_blotches(canvas, channels) for canvas in manifest.canvases]
        predictor = PaddedPredictor(
            InferenceStep(model, open_device("cpu", "fp32")), partial(export_layout, manifest), manifest.inputs
        )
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


def _blotches(canvas: Size, channels: int) -> np.ndarray:
    """Make a random picture of the canvas's size. It has no flat part, where scores would tie."""
    coarse = np.random.default_rng(0).integers(256, size=(canvas[0] // 16, canvas[1] // 16, channels), dtype=np.uint8)
    bands = (Image.fromarray(band) for band in coarse.transpose(2, 0, 1))
    return np.dstack([np.asarray(band.resize(canvas[::-1], Image.Resampling.BICUBIC)) for band in bands])
