"""Run a finished run's model on its training images, so that its report can rank their likely label errors."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from tpu_detection.backend.peers import PeerLost
from tpu_detection.config import Config
from tpu_detection.core.canvas import Size
from tpu_detection.core.records import Detection, Record
from tpu_detection.core.sampling import spread
from tpu_detection.core.specs import InputSpec
from tpu_detection.core.tiling import tile_size
from tpu_detection.data.identity.image_digests import pixel_digest
from tpu_detection.data.loading.examples import read_pixels
from tpu_detection.data.loading.torch_dataset import seeded
from tpu_detection.data.pixels.bands import to_picture
from tpu_detection.data.training_data import TrainingData
from tpu_detection.errors import InputError
from tpu_detection.evaluation.outcome import Outcome
from tpu_detection.inference.batching import Predicts
from tpu_detection.inference.scoring.model_outcome import read_ahead
from tpu_detection.process.progress import progress_bar
from tpu_detection.runtime.hosts import Hosts

logger = logging.getLogger(__name__)

MOST_EXAMPLES = 5000
"""The most images, or tiles, that are checked."""


def images_to_check(data: TrainingData, config: Config, steps: int, inputs: InputSpec, compiles: bool) -> list[Record]:
    """Choose evenly among the training images. They are never more than were trained on, so a short run stays short.

    compiles: whether a new canvas costs a compile. Then only the images on a canvas of validation are chosen.
    """

    def canvas(record: Record) -> Size:
        return inputs.layout(tile_size((record.height, record.width), data.tile), config.data.canvases or ())[1]

    records: Sequence[Record] = data.train.records
    if compiles:
        ready = set(map(canvas, data.val.records))
        records = [record for record in records if canvas(record) in ready]
    examples = min(MOST_EXAMPLES, steps * config.train.batch_size)
    return spread(records, examples * len(data.train.records) // len(data.examples))


def training_outcome(
    predictor: Predicts, data: TrainingData, records: Sequence[Record], hosts: Hosts, should_stop: Callable[[], bool]
) -> Outcome:
    """Detect boxes in these training images. Every host must call this.

    The outcome lacks the images that cannot be read, and those left at a stop or a failure.
    """

    def read(record: Record) -> tuple[int | str, np.ndarray | None]:
        with suppress(InputError):  # Training has warned of each bad image.
            return record.image_id, _pixels(data, record)
        return record.image_id, None

    own: dict[int | str, list[Detection]] = {}
    share = hosts.share(records)
    # A Dataset is read under a seed of the global generators, which threads would share.
    loaded = (read(record) for record in share) if data.datasets else read_ahead(read, share)

    def images() -> Iterator[tuple[int | str, np.ndarray]]:
        in_time = itertools.takewhile(lambda _: not should_stop(), loaded)
        return ((key, pixels) for key, pixels in in_time if pixels is not None)

    bar = progress_bar("Checking the labels", len(share), "image", leave=False, delay=2, disable=not hosts.is_first)
    try:
        with closing(loaded), bar:
            for key, found in predictor.predict(images()):
                own[key] = [replace(each, mask=None, keypoints=None) for each in found]
                bar.update()
    except PeerLost:
        raise
    except Exception as error:  # A Dataset or a user's model may raise anything.
        logger.warning("The run has finished, but not all its training labels are checked. %s", error)
        list(predictor.predict(()))  # The other hosts need this one until they are done.
    detections = {key: found for part in hosts.gather(own) for key, found in part.items()}
    checked = replace(data.train, records=tuple(record for record in records if record.image_id in detections))
    return Outcome(checked, detections, ["box"], lambda record: to_picture(_pixels(data, record), data.images.ranges))


def _pixels(data: TrainingData, record: Record) -> np.ndarray:
    """Read the image that the record's labels belong to. A Dataset's transforms must repeat their first draw."""
    if not data.datasets:
        return read_pixels(record, data.images)
    with seeded(int(record.image_id)):
        pixels = data.read(record).image.permute(1, 2, 0).numpy()
    if pixel_digest(pixels) not in record.digests:
        raise InputError(f"The Dataset gives another image as item {record.image_id} at each read.")
    return pixels
