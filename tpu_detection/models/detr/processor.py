"""Convert between transformers' image processors and the options that resize and normalise in the same way."""

import logging
from collections.abc import Mapping
from typing import Any

import transformers
from PIL import Image

from tpu_detection.config.families.detr import Resize
from tpu_detection.core.specs import InputSpec, Resampling
from tpu_detection.errors import InputError
from tpu_detection.models.backbones.normalisation import normalisation_of

logger = logging.getLogger(__name__)

_FILTERS = {"lanczos": "bicubic", "box": "bilinear", "hamming": "bilinear"}
"""The closest of our filters to each of Pillow's others. transformers' torchvision backend lacks these too."""
_CLASSES = {"detr": "DetrImageProcessor", "rf_detr": "RfDetrImageProcessor"}


def processor_class(name: str) -> Any:
    return getattr(transformers, _CLASSES.get(name, "RTDetrImageProcessor"))


def options_of(processor: Any, default: InputSpec) -> dict[str, Any]:
    """Return the processor's settings as options. A default mean is omitted, so that it can follow the channels."""
    size, padded = _sides(processor.size), _sides(processor.pad_size) if processor.do_pad else {}
    square = dict.fromkeys(("height", "width"), max(size.values(), default=0))
    if processor.do_resize and size.keys() == {"height", "width"} and padded in ({}, size):
        options = {"resize": "stretch", "min_size": size["height"], "max_size": size["width"]}
    elif processor.do_resize and size.keys() == {"shortest_edge", "longest_edge"} and not padded:
        options = {"resize": "fit", "min_size": size["shortest_edge"], "max_size": size["longest_edge"]}
    elif processor.do_resize and len(size) == 2 and len({*size.values()}) == 1 and padded == square:
        options = {"resize": "square", "min_size": square["height"], "max_size": square["height"]}
    else:
        raise InputError(
            f"An image processor with do_resize={processor.do_resize}, size={size} and pad_size={padded or None} is "
            "not supported. Give it a height and width, a shortest_edge and longest_edge, or an equal max_height and "
            "max_width with that pad_size."
        )
    mean, std = normalisation_of(processor)
    is_default = (mean, std) == (default.mean, default.std)
    return options if is_default else options | {"image_mean": mean, "image_std": std}


def resampling_of(processor: Any, usual: Resampling) -> Resampling:
    """Return how the processor resamples. Its settings do not say whether it antialiases, so `usual` does."""
    stated = getattr(processor.resample, "value", processor.resample)  # Pillow's number, or torchvision's name.
    name = Image.Resampling(stated).name.lower() if isinstance(stated, int) else (stated or "bilinear").split("-")[0]
    closest: Any = _FILTERS.get(name, name)
    if closest != name:
        logger.warning("The image processor's filter is %s, but the images are resized with %s.", name, closest)
    return Resampling(
        closest, usual.antialias, "torchvision" if "max_height" in _sides(processor.size) else usual.rounding
    )


def processor_for(name: str, inputs: InputSpec, resize: Resize) -> Any:
    short, long = inputs.min_sizes[-1], inputs.max_size
    edges, box = {"shortest_edge": short, "longest_edge": long}, {"max_height": long, "max_width": long}
    sizes: dict[str, Any] = {
        "stretch": {"size": {"height": short, "width": long}},
        "fit": {"size": edges},
        "square": {
            "size": edges if inputs.resampling.rounding == "transformers" else box,
            "do_pad": True,
            "pad_size": {"height": long, "width": long},
        },
    }
    normalising = {"do_normalize": True, "image_mean": inputs.mean, "image_std": inputs.std}
    resample = Image.Resampling[inputs.resampling.filter.upper()]
    return processor_class(name)(resample=resample, **normalising, **sizes[resize])


def _sides(size: Mapping[str, int | None] | None) -> dict[str, int]:
    return {key: value for key, value in dict(size or {}).items() if value}
