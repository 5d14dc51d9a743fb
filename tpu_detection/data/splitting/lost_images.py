"""Let a run go on after bad images were removed from its data, or mended."""

import logging
from dataclasses import replace
from pathlib import Path

from tpu_detection.core.records import LostImage
from tpu_detection.data.reading.problems import show
from tpu_detection.data.splitting.saved_split import SavedSplit
from tpu_detection.data.training_data import TrainingData

logger = logging.getLogger(__name__)

_MOST_LOST = 0.25
"""A share of the images. Beyond it this is another data set, or a copy that has not finished."""


def as_in_run(data: TrainingData, saved: SavedSplit, digests: tuple[str, str]) -> TrainingData | None:
    """The data in the run's own split and order, so that its schedule and batches stay. None if more has changed.

    A lost training image leaves a blank. An image that was skipped when the run began stays out of it.
    """
    now, known = data.saved_split, {*saved.train, *saved.val}
    records = dict(zip([*now.train, *now.val], data.train.records + data.val.records, strict=True))
    lost, mended = known - records.keys(), records.keys() - known
    # The first release stored no digest for each image.
    is_relabelled = any(saved.labels.get(name, label) != label for name, label in now.labels.items())
    val = tuple(records[name] for name in saved.val if name in records)
    is_within_limits = len(lost) <= max(_MOST_LOST * len(known), 1) and len(mended) <= saved.skipped
    if data.datasets or is_relabelled or not is_within_limits or not val:
        return None

    def blank(name: str) -> LostImage:
        size = saved.labels[name].split()[:2] if name in saved.labels else (val[0].height, val[0].width)
        height, width = map(int, size)
        return LostImage(name, Path(name), height, width, ())

    train = replace(data.train, records=tuple(records.get(name) or blank(name) for name in saved.train))
    names = replace(saved, labels=saved.labels or now.labels)
    restored = replace(data, train=train, val=replace(data.val, records=val), names=names)
    if lost or mended:
        return replace(restored, stands_for=digests)
    return restored if restored.matches(*digests) else None


def report_changes(data: TrainingData, saved: SavedSplit) -> None:
    now, known = {*data.saved_split.train, *data.saved_split.val}, {*saved.train, *saved.val}
    if lost := sorted(known - now):
        logger.warning("%d of the run's images are gone or bad, and it goes on without them: %s", len(lost), show(lost))
    if mended := sorted(now - known):
        logger.warning("%d images that were bad when the run began stay out of it: %s", len(mended), show(mended))
