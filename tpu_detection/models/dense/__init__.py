"""RetinaNet and FCOS, which predict classes and boxes at every cell of a feature pyramid."""

# Pickled configs look for their options here.
from tpu_detection.config.families.dense import FcosOptions, RetinaNetOptions  # noqa: F401
