"""Predict with an export, in its own runtime."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import torch

from tpu_detection.core.canvas import Size, canvases_holding, smallest_canvas
from tpu_detection.core.records import Detection
from tpu_detection.data.pixels.bands import Pixels
from tpu_detection.errors import InputError
from tpu_detection.exports.formats import FORMATS, require_packages
from tpu_detection.exports.manifest import ExportManifest
from tpu_detection.inference.batching import Key, PaddedPredictor, Predicts


def export_predictor(folder: Path, manifest: ExportManifest, threshold: float) -> Predicts:
    """Load an export as a predictor. The code that it holds for its users is never run: the package has a copy."""
    require_packages(manifest.format, to_write=False)
    needed = [manifest.any_size.file] if manifest.any_size else [each.file for each in manifest.files]
    if missing := [name for name in needed if not (folder / name).is_file()]:
        raise InputError(f"{folder / missing[0]} is missing. Copy the whole export again.")
    try:
        detect = FORMATS[manifest.format].load(folder, manifest, threshold)
    except InputError:
        raise
    except Exception as error:  # Each runtime has error classes of its own.
        cause = (str(error).splitlines() or [type(error).__name__])[0][:500]
        raise InputError(f"Cannot load {folder}: {cause}. Copy it again, or export the model anew.") from error
    if manifest.any_size or not FORMATS[manifest.format].takes_batches:
        return OneAtATime(detect)
    return PaddedPredictor(torch.no_grad()(detect), partial(export_layout, manifest), manifest.inputs)


class OneAtATime:
    def __init__(self, detect: Callable[[Pixels], list[Detection]]) -> None:
        self._detect = detect

    def predict(self, items: Iterable[tuple[Key, Pixels]]) -> Iterator[tuple[Key, list[Detection]]]:
        return ((key, self._detect(image)) for key, image in items)


def export_layout(manifest: ExportManifest, original: Size) -> tuple[Size, Size]:
    """Return an image's resized size and its canvas. One that fits none of the export's canvases is shrunk."""
    size = manifest.inputs.resized(original)
    if not canvases_holding(size, manifest.canvases):
        room = max(min(height / original[0], width / original[1]) for height, width in manifest.canvases)
        size = max(math.floor(original[0] * room), 1), max(math.floor(original[1] * room), 1)
    return size, smallest_canvas([size], manifest.canvases)
