"""Read a state dict from a file or a web address, without running any code in it."""

import argparse
import io
import json
import pickle
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from tpu_detection.credentials import cause_of
from tpu_detection.data.identity.history import METADATA_KEY, History
from tpu_detection.errors import InputError
from tpu_detection.models.downloads import download, read_url
from tpu_detection.storage.location import Location
from tpu_detection.storage.refusals import lacks_rights

_WRAPPERS = ("model", "state_dict", "model_state_dict", "model_state")
"""The keys under which training scripts keep the state dict."""
_CHECK_THE_URL = "Check the address and the connection, then try again."
_SAVE_IT = "Save it with torch.save(model.state_dict(), path)."


def read_weights_file(file: Location) -> tuple[dict[str, Tensor], History]:
    try:
        content = download(file.text, lambda: read_url(file.text), _CHECK_THE_URL) if file.is_web else file.read()
    except InputError:
        raise
    except (OSError, ValueError) as error:
        cause = cause_of(error, file.text)
        way_out = "Check your login or token" if lacks_rights(error) else "Check the path and the connection"
        raise InputError(f"Cannot read the weights {file}: {cause}. {way_out}, then try again.") from None
    found: Any
    try:
        if file.name.endswith(".safetensors"):
            found = safetensors.torch.load(content)
            metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__")
        else:
            # torchvision's training scripts save their arguments beside the weights.
            with torch.serialization.safe_globals([argparse.Namespace]):
                found = torch.load(io.BytesIO(content), "cpu", weights_only=True)
            metadata = getattr(found, "_metadata", None)
        stored = (metadata or {}).get(METADATA_KEY)
        history = History.from_dict(json.loads(stored)) if stored else History()
    except Exception as error:  # A damaged file raises many types.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise InputError(f"{file} holds Python objects, and loading those could run code. {_SAVE_IT}") from None
        if file.is_web:  # A server that states no length can break off unnoticed.
            raise InputError(
                f"The download of {file} is damaged, or holds no weights. Check that the address gives the file "
                "itself and not a web page, then try again."
            ) from None
        raise InputError(f"{file} is damaged, or holds no weights. Copy it again. {_SAVE_IT}") from error
    if isinstance(found, Mapping):
        found = next((found[key] for key in _WRAPPERS if isinstance(found.get(key), Mapping)), found)
    pairs = found.items() if isinstance(found, Mapping) else ()
    if not (state := {key: value for key, value in pairs if isinstance(key, str) and isinstance(value, Tensor)}):
        raise InputError(f"{file} holds no state dict. {_SAVE_IT}")
    # DistributedDataParallel, Lightning and torch.compile put a name in front.
    prefix = next((key.partition("backbone.")[0] for key in state if "backbone." in key), "")
    return {key.removeprefix(prefix): value for key, value in state.items()}, history
