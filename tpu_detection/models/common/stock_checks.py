"""Notice a user's code in a place where torchvision or transformers would run it and the static model would not."""

import re
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType

import torch
from torch import nn

from tpu_detection.errors import InputError

_LIBRARIES = ("torch", "torchvision", "tpu_detection")
_ONLY_IN_TRAINING = re.compile(r"loss|Matcher|[Ss]ampl|encode|assign_|add_gt_|project_masks|to_heatmap|box_similarity")
"""Matches the names of the torchvision code that only training runs."""


def require_stock(name: str, part: object, stock: type, methods: tuple[str, ...]) -> None:
    if not isinstance(part, stock):
        fault = f"is a {type(part).__name__}"
    elif changed := [method for method in methods if _is_custom(part, stock, method)]:
        fault = f"is a {type(part).__name__} with its own {', '.join(changed)}"
    else:
        return
    raise InputError(
        f"{name} {fault}, which cannot be made static: tpu_detection reads this part's settings and runs its own "
        f"code in its place. Use torchvision's {stock.__name__} there. For a loss or post-processing of your own, "
        "subclass our model and override `losses` or `detect`."
    )


def _is_custom(part: object, stock: type, method: str) -> bool:
    function = getattr(getattr(part, method), "__func__", None)
    is_ours = getattr(function, "__module__", "").startswith("tpu_detection.")
    return function is not getattr(stock, method) and not is_ours


def skipped_code(
    name: str, part: object, stock: type, methods: Iterable[str], *, is_called: bool = True
) -> Iterator[str]:
    """Yield a description of each of `methods` that was replaced, on `part` or on torchvision's class `stock`.

    is_called: whether the model calls the part, so that its hooks and a subclass's `forward` do run.
    """
    for method in methods:
        if _is_replaced(getattr(stock, method), method):
            yield f"the patched {stock.__name__}.{method}"
        elif not (is_called and method == "forward") and _is_replaced(getattr(part, method, None), method):
            yield f"the replaced {name}.{method}"
    if not is_called and isinstance(part, nn.Module) and hooks_of(part):
        yield f"the hook on {name}"


def patched_functions(module: ModuleType, *names: str) -> Iterator[str]:
    return (
        f"the patched {module.__name__}.{name}" for name in names if _is_replaced(getattr(module, name, None), name)
    )


def refuse(changes: Iterable[str], *, training: bool = True) -> None:
    """Raise InputError if there are changes. Without `training`, allow those that cannot alter a detection."""
    if lost := [each for each in changes if training or not _ONLY_IN_TRAINING.search(each)]:
        raise InputError(
            f"tpu_detection runs its own static code in place of {' and '.join(lost)}, which would have no effect. "
            "Undo that change. To alter losses or detections, subclass the model and override `losses` or `detect`."
        )


def own_methods(model: object, kept: type) -> list[str]:
    """Return the methods of the class `kept` that the model's other classes override, each as Class.method."""
    return [
        f"{cls.__name__}.{name}"
        for cls in type(model).__mro__
        if not issubclass(kept, cls)
        for name, value in vars(cls).items()
        if callable(value) and not name.startswith("__") and hasattr(kept, name)
    ]


def hooks_of(layer: nn.Module) -> list[Callable[..., object]]:
    tables = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    return [hook for table in tables for hook in table.values()]


def is_untouched(part: nn.Module) -> bool:
    """True if none of the part's layers has a hook or a patched `forward`, so that a shortcut may replace them."""
    if any(map(hooks_of, part.modules())):
        return False
    # Dynamo cannot tell whose method a layer has.
    return torch.compiler.is_dynamo_compiling() or not any(_is_replaced(x.forward, "forward") for x in part.modules())


def _is_replaced(function: object, name: str) -> bool:
    if function is None:
        return False
    function = getattr(function, "__func__", function)
    # Not `__module__`, which functools.wraps copies.
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.partition(".")[0] not in _LIBRARIES or getattr(function, "__name__", None) != name
