"""Notice a user's code in a place where torchvision would run it and the static model would not."""

import warnings
from collections.abc import Iterable, Iterator
from types import ModuleType

from torch import nn

from tpu_detection.errors import InputError

_LIBRARIES = ("torch", "torchvision", "tpu_detection")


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
    """The `methods` that were replaced, on `part` or on torchvision's class `stock`.

    is_called: whether the model calls the part, so that its hooks and a subclass's `forward` do run.
    """
    for method in methods:
        if _is_replaced(getattr(stock, method), method):
            yield f"the patched {stock.__name__}.{method}"
        elif not (is_called and method == "forward") and _is_replaced(getattr(part, method, None), method):
            yield f"the replaced {name}.{method}"
    if not is_called and isinstance(part, nn.Module) and (part._forward_hooks or part._forward_pre_hooks):
        yield f"the hook on {name}"


def patched_functions(module: ModuleType, *names: str) -> Iterator[str]:
    return (
        f"the patched {module.__name__}.{name}" for name in names if _is_replaced(getattr(module, name, None), name)
    )


def warn_of(changes: Iterable[str]) -> None:
    for change in changes:
        warnings.warn(
            f"tpu_detection runs its own static code in place of {change}, so that change has no effect. To alter "
            "losses or detections, subclass the model and override `losses` or `detect`.",
            stacklevel=1,
        )


def _is_replaced(function: object, name: str) -> bool:
    if function is None:
        return False
    function = getattr(function, "__func__", function)
    # Not `__module__`, which functools.wraps copies.
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.partition(".")[0] not in _LIBRARIES or getattr(function, "__name__", None) != name
