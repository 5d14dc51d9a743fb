"""Detect objects in images from Python."""

import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from tpu_detection.core.canvas import Size
from tpu_detection.core.input_checks import check_class_names
from tpu_detection.core.records import Detection
from tpu_detection.core.thresholds import DEFAULT_THRESHOLD
from tpu_detection.data.pixels.bands import to_array, to_unit
from tpu_detection.data.reading.problems import show
from tpu_detection.data.vanishing import shrinking_warning
from tpu_detection.errors import InputError
from tpu_detection.inference.frames import Frame, OnError, frames_of
from tpu_detection.inference.prediction import Prediction
from tpu_detection.inference.ready_detector import open_detector
from tpu_detection.inference.threshold_choice import ScoreThreshold, for_classes, given_thresholds, stored_thresholds

logger = logging.getLogger(__name__)

_BATCHES_AT_ONCE = 12
"""A batch holds images of one canvas, so reading ahead by two batches for each of six canvases fills them better."""


class Predictor:
    """A predictor loads a model once, and then detects objects in any number of images.

    model: a run folder, an export, or a model, which is moved to the device.
    score_threshold: keep the detections that score above it. "auto" takes each class's stored threshold. It may also
        be the `thresholds` of an evaluation, or a file of them. The attribute `thresholds` has those in use.
    classes: the names of labels 1, 2 and so on, for a model that has not been through `train` or `load`.
    tile: the side of the overlapping tiles to detect in. By default that of training; 0 takes each image whole.
    pixel_range: the values of black and white in images of over 8 bits. By default those of training.
    """

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str],
        *,
        score_threshold: ScoreThreshold = DEFAULT_THRESHOLD,
        classes: Sequence[str] | None = None,
        device: str | None = None,
        precision: str | None = None,
        tile: int | None = None,
        pixel_range: Sequence[float] | None = None,
    ) -> None:
        given = given_thresholds(score_threshold)
        check_class_names(classes)
        detector = open_detector(model, device=device, precision=precision, classes=classes, to_predict=True)
        self.thresholds = for_classes(given, detector.classes) if given else stored_thresholds(detector)
        self._by_label = self.thresholds.of_each(detector.classes)
        if never := [name for name, value in self.thresholds.classes.items() if value == 1]:
            logger.warning("The score threshold of %s is 1, so no such object is reported.", show(never))
        self.detector = replace(detector, floor=min(self._by_label)).with_pixel_range(pixel_range)
        self._tile = self.detector.tile(tile)
        self._predictor = self.detector.tiled_predictor(self._tile)
        self._has_warned = self._has_warned_of_limit = False

    @property
    def classes(self) -> Sequence[str]:
        """The names of labels 1, 2 and so on."""
        return self.detector.classes

    def __call__(self, sources: Any) -> list[Prediction]:
        """Detect objects, and return one result for each image, in order.

        sources: a path, folder or glob, a PIL image, an RGB array [h, w, channels], a tensor [channels, h, w], or any
            iterable of them. Each frame of a video and each page of a TIFF is an image.
        """
        return list(self.stream(sources))

    def stream(self, sources: Any, on_error: OnError | None = None) -> Iterator[Prediction]:
        """Yield each image's result as soon as it is ready, so that memory does not grow with their number.

        on_error: gets the name and the InputError of an unreadable input, which is then skipped.
        """
        on_error, ready = on_error or _raise, self.detector
        frames = frames_of(sources, on_error)
        at_once = _BATCHES_AT_ONCE * ready.batch_size if ready.batch_size > 1 else 1
        while chunk := list(itertools.islice(frames, at_once)):
            faults: dict[int, InputError] = {}
            images = self._read(chunk, faults)
            with self._with_threshold():
                own = {index: (size, found) for (index, size), found in self._predictor.predict(images)}
            shares = ready.hosts.gather((own, faults))
            results = {index: result for share, _ in shares for index, result in share.items()}
            faults = {index: fault for _, share in shares for index, fault in share.items()}
            for index, frame in enumerate(chunk):
                if index in faults:
                    on_error(frame.name, faults[index])
                    continue
                size, found = results[index]
                kept = self._kept(found, frame)
                has_masks, ranges = ready.task == "mask", ready.data.pixel_range
                yield Prediction(size, ready.classes, frame, kept, has_masks, ready.keypoints, ranges)

    def _kept(self, found: Sequence[Detection], frame: Frame) -> list[Detection]:
        """Apply each class's threshold. Warn if detections that it drops have used up the model's slots."""
        kept = [each for each in found if each.score > self._by_label[each.label - 1]]
        above_floor = sum(each.score > self.detector.floor for each in found)
        if len(kept) < above_floor == self.detector.max_detections and not (self._tile or self._has_warned_of_limit):
            self._has_warned_of_limit = True
            logger.warning(
                f"{frame.name} reached the model's limit of {above_floor} detections before each class's threshold "
                "was applied, and may hold more. Later images are not listed."
            )
        return kept

    def _read(
        self, chunk: Sequence[Frame], faults: dict[int, InputError]
    ) -> Iterator[tuple[tuple[int, Size], np.ndarray]]:
        """Yield this host's share of the images, and note in `faults` those that cannot be read."""
        reader = self.detector.images
        for index in self.detector.hosts.share(range(len(chunk))):
            frame = chunk[index]
            try:
                stored = frame.stored(keep_alpha=reader.channels not in (1, 3))
                if frame.path is None and isinstance(stored, np.ndarray) and stored.dtype.kind == "f":
                    reader.check(stored, frame.name)
                    # Not rounded to 8 bits, so that it gives what the model itself gives.
                    pixels = to_array(to_unit(stored, reader.ranges), reader.channels, frame.name)
                else:
                    pixels = reader.convert(stored, frame.name)
            except InputError as error:
                faults[index] = error
                continue
            size = pixels.shape[0], pixels.shape[1]
            inputs, scale = self.detector.inputs, self.detector.scale
            if not self._has_warned and (text := shrinking_warning(frame.name, size, inputs, self._tile, scale)):
                self._has_warned = True
                logger.warning("%s", text)
            yield (index, size), pixels

    @contextmanager
    def _with_threshold(self) -> Iterator[None]:
        """Give the model the lowest of our thresholds for the block, and then restore its own."""
        if (model := self.detector.model) is None:
            yield
            return
        earlier, model.score_threshold = model.score_threshold, self.detector.floor
        try:
            yield
        finally:
            model.score_threshold = earlier


def predict(
    model: nn.Module | str | os.PathLike[str],
    sources: Any,
    *,
    score_threshold: ScoreThreshold = DEFAULT_THRESHOLD,
    classes: Sequence[str] | None = None,
    device: str | None = None,
    precision: str | None = None,
    tile: int | None = None,
    pixel_range: Sequence[float] | None = None,
) -> list[Prediction]:
    """Detect objects, and return one result for each image, in order. It is `Predictor(model, ...)(sources)`."""
    predictor = Predictor(
        model,
        score_threshold=score_threshold,
        classes=classes,
        device=device,
        precision=precision,
        tile=tile,
        pixel_range=pixel_range,
    )
    return predictor(sources)


def _raise(name: str, error: InputError) -> None:
    raise error
