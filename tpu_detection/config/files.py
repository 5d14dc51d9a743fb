"""Find and read config files."""

import os
from pathlib import Path
from typing import Any

import yaml

from tpu_detection.config.schema import Config, parse_config
from tpu_detection.errors import InputError
from tpu_detection.storage.location import Location
from tpu_detection.storage.yaml_dialect import load_typed


def shipped_configs() -> dict[str, Path]:
    """Return the shipped configs by name. They lie inside an installed package, and beside it in a clone."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*/*.yaml"))}


def load_config(path: str | os.PathLike[str]) -> Config:
    """Read and check a YAML config, given by its path, its URL or the name of one that ships with the package.

    Every fault is reported at once.
    """
    return parse_config(read_settings(path), str(path))


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the sections of a config file, without validating them."""
    source, shipped = Location.of(path), shipped_configs()
    if (name := source.text.removesuffix(".yaml")) in shipped and not source.path.is_file():
        source = Location.of(shipped[name])
    try:
        content = source.read()
    except FileNotFoundError as error:
        raise InputError(
            f"Cannot read the config {path}: there is no such file. Give a file, or one of: {', '.join(shipped)}."
        ) from error
    try:
        settings = load_typed(content)
    except yaml.MarkedYAMLError as error:  # Its own text quotes a piece of the line, which may be a URL's token.
        marks = [(error.context, error.context_mark), (error.problem, error.problem_mark)]
        faults = [text + (f" (line {at.line + 1}, column {at.column + 1})" if at else "") for text, at in marks if text]
        raise InputError(f"{path} is not valid YAML: {', '.join(faults)}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(settings, dict):
        raise InputError(f"{path} should hold sections such as `model:`. See docs/configuration.md.")
    return settings


def read_value(key: str, text: str) -> Any:
    """Return the value of `--set key=text`, reading the text as in a config file."""
    try:
        return load_typed(text, key.rpartition(".")[2])
    except (yaml.YAMLError, RecursionError, ValueError):
        raise InputError(f"The value of {key}, {text!r}, is not valid YAML. Write a list as [1, 2].") from None
