"""Read the data for a run. A resumed run keeps its split and the pixel range that it began with."""

from collections.abc import Callable
from dataclasses import replace

from tpu_detection.data.for_training import Needs
from tpu_detection.data.identity.history import History
from tpu_detection.data.splitting.lost_images import as_in_run
from tpu_detection.data.training_data import TrainingData
from tpu_detection.training.planning.resume import EarlierRun


class DataReader:
    """Reads the data once for each earlier run, since finding a default folder already needs it."""

    def __init__(self, read: Callable[[Needs], TrainingData]) -> None:
        self._read = read
        self._by_run: dict[str, TrainingData] = {}

    def read(self, needs: Needs, run: EarlierRun | None) -> TrainingData:
        if run is None or (split := run.split) is None:
            return self._read(needs)
        if run.folder.text not in self._by_run:
            needs = replace(needs, history=History() if split.early_rules else split.history, stored=split)
            if not needs.settings.pixel_range:
                settings = needs.settings.model_copy(update={"pixel_range": run.config.data.pixel_range})
                needs = replace(needs, settings=settings, keeps_ranges=True)
            self._by_run[run.folder.text] = as_in_run(self._read(needs), split, run.digests)
        return self._by_run[run.folder.text]
