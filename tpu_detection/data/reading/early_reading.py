"""The reading that runs of the first two releases began with, and need in order to resume."""

from tpu_detection.data.options import ReadOptions

EARLY_ENCODING = "cp1252"
"""Those releases assumed this encoding for text that is not Unicode."""


class EarlyReading(ReadOptions):
    """Reads labels as those releases did. A search for `early_rules` finds every difference.

    Each spelling is a class of its own, and categories with one name are one class. Those releases also accepted any
    loss, guessed at ambiguous tables, YOLO rows and mask values, and found fewer labels.
    """

    early_rules = True
