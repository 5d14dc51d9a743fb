"""Read a JSON file that states the version of its format."""

import json
from collections.abc import Callable
from typing import TypeVar

import pydantic

from tpu_detection.errors import InputError
from tpu_detection.storage import Location

Model = TypeVar("Model", bound=pydantic.BaseModel)


def read_versioned(file: Location, model: type[Model], damaged: Callable[[str], InputError]) -> Model:
    """The default of the model's `version` is the one that this release reads. damaged: makes that error."""
    known = model.model_fields["version"].default
    try:
        content = json.loads(file.read())
        version = content["version"]
        if version == known:
            return model.model_validate(content)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(f"{file} is missing or damaged ({str(error).splitlines()[0]}).") from error
    raise InputError(f"{file} has format version {version!r}, and this release reads {known}. Upgrade tpu-detection.")
