"""Let a run resume after bad images were removed from its data, or fixed."""

import logging
from dataclasses import replace
from pathlib import Path

from tpu_detection.core.records import LostImage
from tpu_detection.data.reading.problems import show
from tpu_detection.data.splitting.saved_split import SavedSplit
from tpu_detection.data.training_data import TrainingData

logger = logging.getLogger(__name__)

_MOST_LOST = 0.25
"""If a greater share of the images is lost, this is another data set, or a copy that has not finished."""


def as_in_run(data: TrainingData, saved: SavedSplit, digests: tuple[str, str]) -> TrainingData:
    """Return the data in the run's own split and order, so that its schedule and batches stay the same.

    A lost training image leaves a blank. An image that was skipped when the run began stays out of it. If more than
    that has changed, `data` is returned as it is, and does not match the run's `digests`.
    """
    if data.digest == digests[0]:
        return data
    now, known = data.saved_split, {*saved.train, *saved.val}
    records = dict(zip([*now.train, *now.val], data.train.records + data.val.records, strict=True))
    lost, fixed = known - records.keys(), records.keys() - known
    # The first release stored no digest for each image.
    is_relabelled = any(saved.labels.get(name, label) != label for name, label in now.labels.items())
    val = tuple(records[name] for name in saved.val if name in records)
    is_within_limits = len(lost) <= max(_MOST_LOST * len(known), 1) and len(fixed) <= saved.skipped
    if data.datasets or is_relabelled or not is_within_limits or not val:
        return data

    def blank(name: str) -> LostImage:
        size = saved.labels[name].split()[:2] if name in saved.labels else (val[0].height, val[0].width)
        height, width = map(int, size)
        return LostImage(name, Path(name), height, width, ())

    train = replace(data.train, records=tuple(records.get(name) or blank(name) for name in saved.train))
    names = replace(saved, labels=saved.labels or now.labels)
    restored = replace(data, train=train, val=replace(data.val, records=val), names=names)
    if lost:
        logger.warning("Some of the run's images are gone or bad, and it goes on without them: %s", _listed(lost))
    if fixed:
        logger.warning("Images that were bad when the run began stay out of it: %s", _listed(fixed))
    if lost or fixed:
        return replace(restored, original_digests=digests)
    return restored if restored.matches(*digests) else data


def _listed(names: set[str]) -> str:
    return f"{show(sorted(names))} ({len(names)} in all)"
