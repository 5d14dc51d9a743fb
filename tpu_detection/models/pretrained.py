"""Fetch pretrained weights, from torchvision, the Hugging Face Hub or a file, and load them."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torchvision
from torch import Tensor, nn
from torchvision.models import WeightsEnum

from tpu_detection.config import ModelConfig
from tpu_detection.errors import InputError
from tpu_detection.models.detector import Detector
from tpu_detection.models.downloads import download, through_torch_hub
from tpu_detection.models.transfer import for_first_convolution, transfer

logger = logging.getLogger(__name__)

_WAY_OUT = (
    "Check the name and the connection. Offline, set model.weights_backbone in a config to a local .safetensors file."
)


def load_detector(model: Detector, settings: ModelConfig, class_names: Sequence[str]) -> None:
    """Load torchvision's weights for the whole detector."""
    weights = detector_weights(settings)
    source = f"{settings.name} {settings.weights}"
    transfer(model, torchvision_state(weights), source, weights.meta["categories"][1:], class_names)


def detector_weights(settings: ModelConfig) -> WeightsEnum:
    return _named_weights(settings.name, str(settings.named_weights), "model.weights", ", or give a path")


def torchvision_state(weights: WeightsEnum) -> dict[str, Tensor]:
    load = partial(weights.get_state_dict, progress=True, check_hash=True, weights_only=True)
    return dict(download(f"{weights} from {weights.url}", lambda: through_torch_hub(weights.url, load), _WAY_OUT))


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
    return torchvision_state(_named_weights(backbone, source, "model.weights_backbone", alternatives))


def _from_hub(repository: str, **options: Any) -> Path:
    import huggingface_hub

    request = partial(huggingface_hub.hf_hub_download, repository, "model.safetensors", **options)
    return Path(download(f"{repository} from the Hugging Face Hub", request, _WAY_OUT))


def load_state(module: nn.Module, state: dict[str, Any], source: str, target: str) -> None:
    try:
        module.load_state_dict(for_first_convolution(module, state))
    except RuntimeError as error:
        first_fault = str(error).splitlines()[1].strip()[:200]
        raise InputError(f"The weights {source} do not fit {target}. Use weights made for it. {first_fault}") from error
