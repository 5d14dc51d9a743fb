"""The reading that runs of the first two releases began with, and need in order to resume."""

from tpu_detection.data.options import ReadOptions

EARLY_ENCODING = "cp1252"
"""What they took text for that is not Unicode."""


class EarlyReading(ReadOptions):
    """Each spelling is a class of its own, and categories with one name are one class.

    Those releases also took any loss, guessed at YOLO's rows and masks' values, and found fewer labels.
    """


def is_early(options: ReadOptions) -> bool:
    return isinstance(options, EarlyReading)
