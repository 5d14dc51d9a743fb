"""The reading of class names that some stored runs began with, and need in order to resume."""

from tpu_detection.data.options import ReadOptions


class NamesAsWritten(ReadOptions):
    """Each spelling is a class of its own, and categories with one name are one class."""
