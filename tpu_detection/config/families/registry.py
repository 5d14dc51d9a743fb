"""Every family of detectors. A new one is a folder and an entry here."""

from tpu_detection.config.families import custom
from tpu_detection.config.families.family import Family
from tpu_detection.models import dense, detr, rcnn, ssd

FAMILIES = (rcnn.FAMILY, dense.FAMILY, ssd.FAMILY, detr.FAMILY, custom.FAMILY)
MODELS = {name: each for family in FAMILIES for name, each in family.models.items()}


def family_of(name: str) -> Family:
    return next(family for family in FAMILIES if name in family.models)
