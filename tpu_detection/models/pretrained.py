"""Fetch pretrained weights, from torchvision, the Hugging Face Hub or a file, and load them."""

import logging
import re
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import safetensors
import safetensors.torch
import torch
import torchvision
from torch import Tensor, nn
from torchvision.models import WeightsEnum

from tpu_detection.config import ModelConfig
from tpu_detection.errors import InputError
from tpu_detection.models.detector import Detector
from tpu_detection.models.transfer import for_first_convolution, transfer

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
_SILENT_SECONDS = 60
_WAY_OUT = (
    "Check the name and the connection. Offline, set model.weights_backbone in a config to a local .safetensors file."
)


def load_detector(model: Detector, settings: ModelConfig, class_names: Sequence[str]) -> None:
    """Load torchvision's weights for the whole detector."""
    weights = detector_weights(settings)
    source = f"{settings.name} {settings.weights}"
    transfer(model, download(weights), source, weights.meta["categories"][1:], class_names)


def detector_weights(settings: ModelConfig) -> WeightsEnum:
    return _named_weights(settings.name, str(settings.named_weights), "model.weights", ", or give a path")


def download(weights: WeightsEnum) -> dict[str, Tensor]:
    try:
        return dict(
            fetching(weights, lambda: weights.get_state_dict(progress=True, check_hash=True, weights_only=True))
        )
    except Exception as error:  # urllib and torch.load raise many types.
        cause = "it broke off, or arrived damaged" if "invalid hash" in str(error) else error
        raise InputError(f"Cannot download {weights} from {weights.url}: {cause}. {_WAY_OUT}") from error


def cached_file(weights: WeightsEnum) -> Path:
    return Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])


def fetching(weights: WeightsEnum, load: Callable[[], Result]) -> Result:
    """Call `load`, which reads the weights through torch's cache.

    torch would wait for ever on a silent server, and keep a broken download, on which every later call then fails.
    """
    cached, timeout = cached_file(weights), socket.getdefaulttimeout()
    was_cached = cached.exists()
    socket.setdefaulttimeout(timeout or _SILENT_SECONDS)
    try:
        return load()
    except Exception:
        if not _is_damaged(cached):
            raise
        cached.unlink()
        if not was_cached:
            raise ConnectionError("it broke off, or arrived damaged") from None
    finally:
        socket.setdefaulttimeout(timeout)
    logger.warning("%s was damaged, and is downloaded again.", cached)
    return fetching(weights, load)


def _is_damaged(file: Path) -> bool:
    try:
        torch.load(file, "cpu", weights_only=True)
    except Exception as error:
        return not isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError | MemoryError)
    return False


def read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read the weights in {path}: {error}. Check the path, or copy it again.") from error


def _named_weights(architecture: str, name: str, key: str, alternatives: str) -> WeightsEnum:
    known = torchvision.models.get_model_weights(architecture).__members__
    member = name.rpartition("_Weights.")[2]
    if member not in known:
        raise InputError(f"{key}: {architecture} has no weights {name!r}. Use one of {', '.join(known)}{alternatives}.")
    return known[member]


def classifier_state(source: str, backbone: str) -> dict[str, Tensor]:
    if source.endswith(".safetensors"):
        return read_safetensors(Path(source).expanduser())
    if re.fullmatch(r"timm/[\w.-]+", source):
        cached = _from_hub(source)
        with suppress(InputError):
            return read_safetensors(cached)
        logger.warning("%s cannot be read, and is downloaded again.", cached)
        return read_safetensors(_from_hub(source, force_download=True))
    alternatives = f", a Hugging Face repository timm/{backbone}.TAG, or a .safetensors file"
    return download(_named_weights(backbone, source, "model.weights_backbone", alternatives))


def _from_hub(repository: str, **options: Any) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repository, "model.safetensors", **options))
    except Exception as error:  # Their classes depend on which HTTP library this release of the client uses.
        raise InputError(f"Cannot download {repository} from the Hugging Face Hub: {error}\n{_WAY_OUT}") from error


def load_state(module: nn.Module, state: dict[str, Any], source: str, target: str) -> None:
    try:
        module.load_state_dict(for_first_convolution(module, state))
    except RuntimeError as error:
        first_fault = str(error).splitlines()[1].strip()[:200]
        raise InputError(f"The weights {source} do not fit {target}. Use weights made for it. {first_fault}") from error
