"""Train on tiles where resizing whole images would make their labelled objects vanish."""

import logging
from dataclasses import replace

from tpu_detection.data.training_data import TrainingData
from tpu_detection.data.vanishing import tile_that_keeps, vanishing
from tpu_detection.errors import InputError
from tpu_detection.runtime.device import Device
from tpu_detection.training.planning.derive import untiled_model
from tpu_detection.training.planning.image_size import is_resizable
from tpu_detection.training.planning.settings import CANVASES, MIN_SIZE, Origin, Setting, Settings

logger = logging.getLogger(__name__)


def with_needed_tiles(data: TrainingData, settings: Settings, device: Device) -> TrainingData:
    """Return the data, tiled if need be, and record the tile in `settings`. The model keeps its image size."""
    if "data.tile" in settings:
        return data
    model = untiled_model(settings, data, device)
    causes = ((split.records, vanishing(split.records, model.inputs, None)) for split in (data.train, data.val))
    records, cause = next((pair for pair in causes if pair[1]), ((), None))
    if not cause:
        return data
    if data.datasets:
        raise InputError(f"{cause} Crop the images in the Dataset, raise image_size, or accept that with tile=0.")
    tile = tile_that_keeps(records, model.inputs)
    logger.info("%s So the run uses tiles of %d pixels. --tile 0 takes each image whole.", cause, tile)
    settings.entries.pop(CANVASES, None)  # They were meant for whole images.
    settings.put(Origin.DERIVED, {"data.tile": tile})
    if MIN_SIZE not in settings and is_resizable(model.name):
        settings.entries[MIN_SIZE] = Setting(model.inputs.min_size, Origin.DERIVED)
    return replace(data, tile=tile)
