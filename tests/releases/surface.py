"""Lists the public surface of whichever tpu_detection is on the path, one promise to a line.

`python surface.py` is run in a release's checkout, and prints only the names that its manual shows. A function's
arguments count as shown with it, since the manual often says no more than that they are torchvision's.
"""

import argparse
import inspect
import re
from pathlib import Path

import tpu_detection
from tpu_detection import cli, ops
from tpu_detection.config import KEYS

MANUAL = ("README.md", "docs/*.md", "notebooks/*.ipynb", "scripts/*.py", "configs/*/*.yaml")


def arguments(name, function):
    """A positional argument keeps its place, and an optional one its default."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        position = f" at {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({each.name}{position})"
        if each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            yield f"{name}({each.name}) is required"
        elif isinstance(each.default, bool | int | float | str):
            yield f"{name}({each.name}) defaults to {each.default!r}"


def members(cls, inherited):
    """Return our public attributes and methods of a class. Only with `inherited` do other public classes' count."""
    bases = [each for each in cls.__mro__[1:] if inherited or each.__name__ not in tpu_detection.__all__]
    ours = [each for each in (cls, *bases) if each.__module__.startswith("tpu_detection")]
    return {name for each in ours for name in (*vars(each), *inspect.get_annotations(each)) if name[0] != "_"}


def names(is_shown, inherited):
    for module in (tpu_detection, ops):
        for name in filter(lambda name: is_shown(rf"\b{name}\b"), module.__all__):
            value, full_name = getattr(module, name), f"{module.__name__}.{name}"
            yield full_name
            if callable(value) and name != "InputError":
                yield from arguments(full_name, value)
            for member in members(value, inherited) if isinstance(value, type) else ():
                if is_shown(rf"(`|def |\.){member}\b"):
                    yield f"{full_name}.{member}"
                    if inspect.isfunction(method := getattr(value, member, None)):
                        yield from arguments(f"{full_name}.{member}", method)


def flags(is_shown):
    (commands,) = (each for each in cli._parser()._actions if isinstance(each, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            shown = [flag for flag in action.option_strings if is_shown(rf"(?<![\w-]){flag}(?![\w-])")]
            for flag in shown if action.option_strings else [f"<{action.dest}>"]:
                yield f"tpu-detection {command} {flag}"
                yield from (f"tpu-detection {command} {flag} {choice}" for choice in action.choices or ())
                if action.required:
                    yield f"tpu-detection {command} {flag} is required"


def surface(is_shown=lambda pattern: True, inherited=True):
    """Every config key is listed, shown or not, because stored configs hold them."""
    return {*names(is_shown, inherited), *flags(is_shown), *(f"config {key}" for key in KEYS)}


if __name__ == "__main__":
    manual = "\n".join(file.read_text() for pattern in MANUAL for file in Path().glob(pattern))
    print(*sorted(surface(lambda pattern: re.search(pattern, manual), inherited=False)), sep="\n")
