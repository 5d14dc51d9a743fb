"""Read a JSON file that states the version of its format."""

import json
from collections.abc import Callable
from typing import TypeVar

import pydantic

from tpu_detection.errors import InputError
from tpu_detection.storage.location import Location

Model = TypeVar("Model", bound=pydantic.BaseModel)
_UPGRADE = "Upgrade tpu-detection."


class TooNew(InputError):
    """A later release wrote the file. It is not damaged, and must be neither skipped nor removed."""


def read_versioned(file: Location, model: type[Model], damaged: Callable[[str], InputError]) -> Model:
    """Read and validate a file whose version must be the default of `model.version`.

    damaged: turns the description of a fault into the error to raise.
    """
    known = model.model_fields["version"].default
    try:
        content = json.loads(file.read())
        version = content["version"]
        if version == known:
            return model.model_validate(content)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        if unknown := _unknown_settings(error):
            raise TooNew(f"{file} is from a newer release: this one does not know {unknown}. {_UPGRADE}") from error
        raise damaged(f"{file} is missing or damaged ({str(error).splitlines()[0]}).") from error
    raise TooNew(f"{file} has format version {version!r}, and this release reads {known}. {_UPGRADE}")


def _unknown_settings(error: Exception) -> str:
    """List the keys and values that the file has and this release does not know."""
    faults = error.errors() if isinstance(error, pydantic.ValidationError) else []
    return ", ".join(
        ".".join(map(str, fault["loc"])) + (f" = {fault['input']!r}" if fault["type"] == "literal_error" else "")
        for fault in faults
        if fault["type"] in ("extra_forbidden", "literal_error")
    )
