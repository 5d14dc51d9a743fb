"""Find the mean and deviation that a backbone's weights were trained with."""

import importlib.util
import json
import logging
from functools import partial
from pathlib import Path
from typing import Any

from tpu_detection.config import ModelConfig
from tpu_detection.errors import InputError
from tpu_detection.models.backbones import require_library
from tpu_detection.models.downloads import download
from tpu_detection.storage.location import Location

logger = logging.getLogger(__name__)

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]
_STATE_IT = "Give the weights' own as model.options.image_mean and image_std."
_USUAL_TAG = ".a1_in1k"
"""The ResNets that `train` chooses by itself have ImageNet's mean, and are spared a request for it."""


def stated_normalisation(settings: ModelConfig) -> Normalisation | None:
    """Return what the backbone's pretrained weights state, or None if they state nothing."""
    if not settings.pretrained:
        return None
    if settings.backbone_library == "torchvision":
        source = settings.weights_backbone or ""
        is_repository = source.startswith("timm/") and not source.endswith((".safetensors", _USUAL_TAG))
        return _of_timm_repository(source) if is_repository else None
    require_library(settings)
    return _of_timm_model(settings.backbone_name) if settings.backbone_library == "timm" else _of_vit(settings)


def normalisation_of(processor: Any) -> Normalisation:
    """Return the mean and deviation with which pixels in 0..1 become those of an image processor of transformers."""
    unit = round(255 * (processor.rescale_factor if processor.do_rescale else 1), 6)
    stated = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean, std = (tuple(each / unit for each in (v if isinstance(v, list | tuple) else [v] * 3)) for v in stated)
    return mean, std


def _of_timm_model(name: str) -> Normalisation | None:
    import timm

    try:
        stated = timm.get_pretrained_cfg(name)
    except RuntimeError:  # An unknown tag is reported when the backbone is built.
        return None
    return (tuple(stated.mean), tuple(stated.std)) if stated else None


def _of_timm_repository(repository: str) -> Normalisation | None:
    """Ask timm, or else the repository's own config, since a torchvision backbone takes these weights without timm."""
    if importlib.util.find_spec("timm") and (known := _of_timm_model(repository.removeprefix("timm/"))):
        return known
    import huggingface_hub

    request = partial(huggingface_hub.hf_hub_download, repository, "config.json")
    try:
        stated = json.loads(Path(download(f"the config of {repository}", request, _STATE_IT)).read_bytes())
    except (InputError, ValueError) as error:  # The weights may be in the cache without it.
        logger.warning("The backbone gets ImageNet's mean and deviation. %s", error)
        return None
    stated = stated.get("pretrained_cfg", stated)
    return (tuple(stated["mean"]), tuple(stated["std"])) if stated.get("mean") and stated.get("std") else None


def _of_vit(settings: ModelConfig) -> Normalisation | None:
    import transformers

    from tpu_detection.models.transformers_folder import download_hub_config

    local = Path(settings.backbone_name)
    folder = local if local.is_dir() else download_hub_config(Location.of(str(settings.backbone)))
    if not (folder and (folder / transformers.utils.IMAGE_PROCESSOR_NAME).is_file()):
        logger.info("%s has no image processor, so it gets ImageNet's mean and deviation.", settings.backbone)
        return None
    try:
        return normalisation_of(transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False))
    except Exception as error:  # transformers raises many types.
        raise InputError(f"Cannot read the image processor of {settings.backbone}: {error}\n{_STATE_IT}") from error
