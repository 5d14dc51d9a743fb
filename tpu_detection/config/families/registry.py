"""Every family of detectors. docs/add-a-detector.md shows how to add one."""

from tpu_detection.config.families import custom, dense, detr, rcnn, ssd
from tpu_detection.config.families.family import Family

FAMILIES = (rcnn.FAMILY, dense.FAMILY, ssd.FAMILY, detr.FAMILY, custom.FAMILY)
MODELS = {name: each for family in FAMILIES for name, each in family.models.items()}


def family_of(name: str) -> Family:
    return next(family for family in FAMILIES if name in family.models)
