"""Any of timm's models that gives feature maps, as a detector's backbone."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
from timm.layers import Format, freeze_batch_norm_2d
from torch import nn

from tpu_detection.config import ModelConfig
from tpu_detection.errors import InputError
from tpu_detection.models.backbones.freezing import freeze_stages
from tpu_detection.models.backbones.pyramids import SimplePyramid, WithFpn

_FOR_ANY_SIZE: dict[tuple[str, ...], dict[str, Any]] = {
    ("swin_transformer", "swin_transformer_v2"): {"strict_img_size": False, "always_partition": True},
    ("vision_transformer", "deit", "eva"): {"dynamic_img_size": True},
}
"""The arguments that let the models of these timm modules take any image size."""


def timm_backbone(settings: ModelConfig, width: int, strides: Sequence[int], top: nn.Module, load: bool) -> nn.Module:
    body = _create(settings, load and settings.pretrained is not None)
    channels, reductions = body.feature_info.channels(), body.feature_info.reduction()
    if (trainable := settings.trainable_backbone_layers) is not None:
        # A stage makes one of the body's maps. timm flattens `stages.1` to `stages_1` in some bodies, and wraps others.
        stages = [rf"^(model\.)?{re.sub('[._]', '[._]', name)}[._]" for name in body.feature_info.module_name()]
        freeze_stages(body.named_parameters(), ["^", *stages], trainable)
    if settings.pretrained:
        freeze_batch_norm_2d(body)
    if len(set(reductions)) == 1:
        return SimplePyramid(body, channels[-1], reductions[0], width, strides, top)
    if reductions[-len(strides) :] != list(strides):
        raise InputError(
            f"{settings.backbone} gives maps at strides {reductions}, but {settings.name} needs {list(strides)}. "
            "Choose another backbone."
        )
    return WithFpn(body, channels[-len(strides) :], width, top, getattr(body, "output_fmt", None) == Format.NHWC)


def _create(settings: ModelConfig, pretrained: bool) -> Any:
    name, source = settings.backbone_name, settings.weights_backbone
    if not timm.is_model(name):
        hint = "".join(f", or try timm/{each}" for each in difflib.get_close_matches(name, timm.list_models(), n=1))
        raise InputError(f"timm has no model {name!r}. See timm.list_models(){hint}.")
    options: dict[str, Any] = {"features_only": True, "pretrained": pretrained, "in_chans": settings.inputs.channels}
    for modules, any_size in _FOR_ANY_SIZE.items():
        options |= any_size if timm.models.is_model_in_modules(name, modules) else {}
    if pretrained and source and source.endswith(".safetensors"):
        options["pretrained_cfg_overlay"] = {"file": str(Path(source).expanduser()), "hf_hub_id": None, "url": None}
    elif pretrained and source and source != "DEFAULT":
        raise InputError(
            f"model.weights_backbone is {source!r}, but a timm backbone names its own weights, as timm/NAME.TAG. "
            "Remove it, or set it to a .safetensors file or to random."
        )
    try:
        return timm.create_model(name, **options)
    except Exception as error:  # timm passes on whatever its models and the Hub's client raise.
        raise InputError(
            f"timm cannot make a backbone of {name}: {error}\nCheck its tag and the connection. Offline, set "
            "model.weights_backbone to a .safetensors file, or to random."
        ) from error
