"""Convert between transformers' image processors and the options that resize and normalise in the same way."""

from collections.abc import Mapping
from typing import Any

import transformers

from tpu_detection.config.families.detr import Resize
from tpu_detection.core.specs import InputSpec
from tpu_detection.errors import InputError
from tpu_detection.models.backbones.normalisation import normalisation_of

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


def processor_for(name: str, inputs: InputSpec, resize: Resize) -> Any:
    short, long = inputs.min_sizes[-1], inputs.max_size
    sizes: dict[str, Any] = {
        "stretch": {"size": {"height": short, "width": long}},
        "fit": {"size": {"shortest_edge": short, "longest_edge": long}},
        "square": {
            "size": {"max_height": long, "max_width": long},
            "do_pad": True,
            "pad_size": {"height": long, "width": long},
        },
    }
    return processor_class(name)(do_normalize=True, image_mean=inputs.mean, image_std=inputs.std, **sizes[resize])


def _sides(size: Mapping[str, int | None] | None) -> dict[str, int]:
    return {key: value for key, value in dict(size or {}).items() if value}
