"""Every family of detectors. docs/add-a-detector.md shows how to add one."""

import difflib
from typing import Any

from tpu_detection.config.families import custom, dense, detr, rcnn, ssd
from tpu_detection.config.families.family import Family

FAMILIES = (rcnn.FAMILY, dense.FAMILY, ssd.FAMILY, detr.FAMILY, custom.FAMILY)
MODELS = {name: each for family in FAMILIES for name, each in family.models.items()}


def family_of(name: str) -> Family:
    return next(family for family in FAMILIES if name in family.models)


def base_name(name: Any) -> Any:
    """Return a model's name without its published size, as d_fine for d_fine_large. Any other value stays as it is."""
    return (kind.size_of if (kind := MODELS.get(str(name))) else None) or name


def names_near(name: str) -> str:
    """Return the choices to offer for an unknown name: the sizes of the model that it starts with, or an overview."""
    plain = name.lower().replace("-", "_")
    bases = dict.fromkeys(each.size_of for each in MODELS.values() if each.size_of)
    if meant := [base for base in bases if plain.replace("_", "").startswith(base.replace("_", ""))]:
        return ", ".join(each for each in MODELS if base_name(each) == max(meant, key=len))
    close = difflib.get_close_matches(plain, MODELS.keys() - {custom.NAME}, n=3, cutoff=0.7)
    return ", ".join(close or [*(each for each, kind in MODELS.items() if kind.takes_backbone), *bases])
