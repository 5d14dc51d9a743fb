"""Notice a user's code in transformers' layers and losses that our model, or a copy of either, would not run."""

import inspect
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from tpu_detection.errors import InputError
from tpu_detection.models.common.stock_checks import hooks_of

_LIBRARIES = {"torch", "torchvision", "transformers", "timm", "accelerate", "scipy", "numpy", "tpu_detection"}
_LIBRARIES |= sys.stdlib_module_names
_LOSSES = {"detr": [], "rt_detr_v2": ["rt_detr"], "d_fine": ["rt_detr", "d_fine"], "rf_detr": ["lw_detr"]}
"""The modules of transformers.loss that each model uses, besides the one that they share."""
_LOSSES["rf_detr_seg"] = ["lw_detr", "rf_detr"]
_REPLACED_CLASSES = ("ForObjectDetection", "ConvEncoder", "MultiscaleDeformableAttention", "FrozenBatchNorm2d")
_MASK_METHODS = ("forward", "segmentation_head", "get_mask_logits")


def require_plain_layers(model: nn.Module) -> None:
    """Refuse a model with hooks or patches. A copy is built from the config, so it would lack them."""
    for name, layer in model.named_modules():
        if any(map(_is_foreign, [*hooks_of(layer), *map(vars(layer).get, ("forward", "_loss_function"))])):
            raise InputError(
                f"The copy would lack your hook or patch on {name or 'the model'}. Remove it, and make the change to "
                "the converted model. For another loss, subclass ours and override `losses`."
            )


def patched_model(stock: Any) -> Iterator[str]:
    """Yield the patches on the classes whose `forward` our own pass replaces."""
    classes = {type(each) for each in stock.modules() if type(each).__name__.endswith(_REPLACED_CLASSES)}
    for cls in sorted({type(stock.model), *classes}, key=str):
        if _is_foreign(cls.forward):
            yield f"the patched {cls.__name__}.forward"
    if hasattr(stock, "segmentation_head"):
        patched = (name for name in _MASK_METHODS if _is_foreign(getattr(type(stock), name, None)))
        yield from (f"the patched {type(stock).__name__}.{name}" for name in patched)


def patched_losses(model_name: str) -> Iterator[str]:
    """Yield the patches on transformers' losses. A module that is not imported cannot have been patched."""
    for suffix in ["for_object_detection", *_LOSSES[model_name]]:
        if module := sys.modules.get(f"transformers.loss.loss_{suffix}"):
            for name, value in vars(module).items():
                if _is_foreign(value):
                    yield f"the patched {module.__name__}.{name}"
                elif inspect.isclass(value) and value.__module__ == module.__name__:
                    yield from (f"the patched {name}.{key}" for key, each in vars(value).items() if _is_foreign(each))


def _is_foreign(code: Any) -> bool:
    """True if `code` is a callable from outside the known libraries and Python itself."""
    code = code.func if isinstance(code, partial) else getattr(code, "__func__", code)
    if not callable(code):
        return False
    # functools.wraps copies `__module__`, but not the globals.
    home = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", None) or "builtins"
    return home == "unittest.mock" or home.partition(".")[0] not in _LIBRARIES
