"""The sizes and shapes of a data set's objects."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from tpu_detection.core.records import Record
from tpu_detection.data.loading.examples import training_objects

_ENOUGH_OBJECTS = 10
_IQR_OF_A_NORMAL = 1.349


class ObjectSizes:
    """An object's size is the root of its box's area, as a share of its image's short side."""

    def __init__(self, records: Iterable[Record]) -> None:
        by_label, self._ratios = defaultdict(list), []
        for record in records:
            for each in training_objects(record):
                width, height = each.box[2] - each.box[0], each.box[3] - each.box[1]
                by_label[each.label].append(math.sqrt(width * height) / min(record.height, record.width))
                self._ratios.append(height / width)
        self._all = np.concatenate(list(by_label.values()))
        self._classes = [np.array(each) for each in by_label.values() if len(each) >= _ENOUGH_OBJECTS] or [self._all]

    @property
    def small(self) -> float:
        """Return the size that three quarters of the objects reach, or that of a small class if it is less.

        AP counts every class equally, so a rare class of small objects matters as much as a common one.
        """
        small_class = np.quantile([np.median(each) for each in self._classes], 0.25, method="lower")
        return float(min(np.quantile(self._all, 0.25), small_class))

    @property
    def spread(self) -> float:
        """Return the factor by which sizes vary within a typical class: one standard deviation, on a log scale."""
        ranges = [np.ptp(np.log(np.quantile(each, (0.25, 0.75)))) for each in self._classes]
        return math.exp(float(np.median(ranges)) / _IQR_OF_A_NORMAL)

    @property
    def aspect_ratios(self) -> list[float]:
        """Return the ratios of height to width of a wide, a typical and a tall object."""
        return np.quantile(self._ratios, (0.1, 0.5, 0.9)).tolist()
