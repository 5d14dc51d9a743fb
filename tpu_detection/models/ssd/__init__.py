"""SSD and SSDlite."""

# Pickled configs look for their options here.
from tpu_detection.config.families.ssd import SsdOptions  # noqa: F401
