"""Train on tiles where resizing whole images would make their labelled objects vanish."""

import logging
from dataclasses import replace

from tpu_detection.data.training_data import TrainingData
from tpu_detection.data.vanishing import tile_that_keeps, vanishing
from tpu_detection.errors import InputError
from tpu_detection.runtime.device import Device
from tpu_detection.training.planning.derive import planned_size
from tpu_detection.training.planning.request import CANVASES, MIN_SIZE, Stated

logger = logging.getLogger(__name__)

_TILE = "data.tile"


def with_needed_tiles(data: TrainingData, stated: Stated, device: Device) -> tuple[TrainingData, Stated]:
    """The model keeps the image size that it would have had, and only the tile is chosen."""
    if _TILE in stated.values:
        return data, stated
    inputs, settings = planned_size(data, device, stated)
    causes = ((split.records, vanishing(split.records, inputs, None)) for split in (data.train, data.val))
    records, cause = next((pair for pair in causes if pair[1]), ((), None))
    if not cause:
        return data, stated
    if data.datasets:
        raise InputError(f"{cause} Crop the images in the Dataset, raise image_size, or accept that with tile=0.")
    tile = tile_that_keeps(records, inputs)
    logger.info("%s So the run uses tiles of %d pixels. --tile 0 takes each image whole.", cause, tile)
    values = {key: value for key, value in stated.values.items() if key != CANVASES}
    short_side = {key: value for key, value in settings.items() if key == MIN_SIZE}
    return replace(data, tile=tile), replace(stated, values=short_side | values | {_TILE: tile})
