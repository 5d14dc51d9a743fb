"""Prints the public surface of whichever tpu_detection is on the path, a promise to a line."""

import argparse
import inspect

import tpu_detection
from tpu_detection import cli, ops
from tpu_detection.config import KEYS

METHODS = {
    "MaskRCNN": ["pad", "forward", "forward_padded", "canvases", "object_slots"],
    "ImageBatch": ["to"],
    "Instances": ["to"],
}


def arguments(name, function):
    """A positional argument keeps its place, and an optional one its default."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        position = f" at {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({each.name}{position})"
        if each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            yield f"{name}({each.name}) is required"
        elif isinstance(each.default, bool | int | float | str):
            yield f"{name}({each.name}) defaults to {each.default!r}"


def names():
    for module in (tpu_detection, ops):
        for name in module.__all__:
            value, full_name = getattr(module, name), f"{module.__name__}.{name}"
            yield full_name
            if callable(value) and name != "InputError":
                yield from arguments(full_name, value)
            for method in METHODS.get(name, ()):
                if callable(member := getattr(value, method, None)):
                    yield from arguments(f"{full_name}.{method}", member)
                elif hasattr(value, method):
                    yield f"{full_name}.{method}"


def flags():
    (commands,) = (each for each in cli._parser()._actions if isinstance(each, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            for flag in action.option_strings or [f"<{action.dest}>"]:
                yield f"tpu-detection {command} {flag}"
                yield from (f"tpu-detection {command} {flag} {choice}" for choice in action.choices or ())
                if action.required:
                    yield f"tpu-detection {command} {flag} is required"


def surface():
    return {*names(), *flags(), *(f"config {key}" for key in KEYS)}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
