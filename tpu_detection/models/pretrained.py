"""Fetch pretrained weights, from torchvision, the Hugging Face Hub or a file, and load them."""

import logging
import re
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torchvision
from torch import Tensor, nn
from torchvision.models import WeightsEnum

from tpu_detection.config import ModelConfig
from tpu_detection.errors import InputError
from tpu_detection.models.common.standalone import for_channels

logger = logging.getLogger(__name__)

_WAY_OUT = (
    "Check the name and the connection. Offline, set model.weights_backbone in a config to a local .safetensors file."
)


def load_detector(model: nn.Module, settings: ModelConfig, predictors: tuple[str, ...]) -> None:
    """Load `settings.weights`. predictors: the layers that keep their random weights if their shapes differ."""
    state, own, source = download(detector_weights(settings)), model.state_dict(), f"{settings.name} {settings.weights}"
    resized = [key for key in state if key.startswith(predictors) and key in own and state[key].shape != own[key].shape]
    if resized:
        layers = ", ".join(dict.fromkeys(key.rpartition(".")[0] for key in resized))
        logger.info("%s was trained for other classes or anchors, so these predictors are replaced: %s", source, layers)
    load_state(model, state | {key: own[key] for key in resized}, source, "the model")


def detector_weights(settings: ModelConfig) -> WeightsEnum:
    return _named_weights(settings.name, str(settings.weights), "model.weights", "")


def download(weights: WeightsEnum) -> dict[str, Tensor]:
    try:
        return dict(weights.get_state_dict(progress=True, check_hash=True, weights_only=True))
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot download {weights} from {weights.url}: {error}. {_WAY_OUT}") from error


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
        return read_safetensors(_from_hub(source))
    alternatives = f", a Hugging Face repository timm/{backbone}.TAG, or a .safetensors file"
    return download(_named_weights(backbone, source, "model.weights_backbone", alternatives))


def _from_hub(repository: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # Their classes depend on which HTTP library this release of the client uses.
        raise InputError(f"Cannot download {repository} from the Hugging Face Hub: {error}\n{_WAY_OUT}") from error


def load_state(module: nn.Module, state: dict[str, Any], source: str, target: str) -> None:
    """Weights for RGB are adapted to a first convolution with other channels."""
    name, first = next((name, each) for name, each in module.named_modules() if isinstance(each, nn.Conv2d))
    given = state.get(key := f"{name}.weight")
    if given is not None and given.dim() == 4 and given.shape[1] == 3 != first.in_channels:
        state = state | {key: for_channels(given, first.in_channels)}
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        first_fault = str(error).splitlines()[1].strip()[:200]
        raise InputError(f"The weights {source} do not fit {target}. Use weights made for it. {first_fault}") from error
