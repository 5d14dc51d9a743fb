"""A plain ViT from transformers, such as DINOv2, under a simple feature pyramid."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import pydantic
import torch
import transformers
from torch import Tensor, nn

from tpu_detection.config.model import ModelConfig, VitShape
from tpu_detection.errors import InputError
from tpu_detection.models.backbones.pyramids import SimplePyramid
from tpu_detection.models.common.standalone import set_input_channels
from tpu_detection.models.downloads import download

_WAY_OUT = "Check the name and the connection. Offline, name a `save_pretrained` folder, as hf://path/to/folder."


class _Body(nn.Module):
    def __init__(self, vit: nn.Module, shape: VitShape) -> None:
        super().__init__()
        self.vit, self.patch = vit, shape.patch_size
        # DINOv2 always resizes its position embedding.
        self.options = {"interpolate_pos_encoding": True} if shape.model_type == "vit" else {}

    def forward(self, pixels: Tensor) -> list[Tensor]:
        rows, columns = (side // self.patch for side in pixels.shape[2:])
        patches = self.vit(pixels, **self.options).last_hidden_state[:, -rows * columns :]
        return [patches.transpose(1, 2).unflatten(2, (rows, columns))]


def vit_backbone(settings: ModelConfig, width: int, strides: Sequence[int], top: nn.Module, load: bool) -> nn.Module:
    shape = settings.vit or read_shape(settings)
    config = transformers.AutoConfig.for_model(**shape.model_dump(exclude_none=True))
    options: dict[str, Any] = {"attn_implementation": "eager", "dtype": torch.float32}
    options |= {"add_pooling_layer": False} if shape.model_type == "vit" else {}
    if load and settings.pretrained:
        vit = _pretrained(settings, config=config, **options)
    else:
        vit = transformers.AutoModel.from_config(config, **options)
    set_input_channels(vit, settings.inputs.channels)
    vit.config.num_channels = vit.embeddings.patch_embeddings.num_channels = settings.inputs.channels
    if settings.trainable_backbone_layers not in (None, 0, 5):
        raise InputError("A ViT has no stages. Set model.trainable_backbone_layers to 0 to freeze it, or remove it.")
    vit.requires_grad_(settings.trainable_backbone_layers != 0)
    return SimplePyramid(_Body(vit.train(), shape), shape.hidden_size, shape.patch_size, width, strides, top)


def read_shape(settings: ModelConfig) -> VitShape:
    found = _from_pretrained(transformers.AutoConfig, settings).to_dict()
    try:
        return VitShape.model_validate({key: found[key] for key in VitShape.model_fields if key in found})
    except pydantic.ValidationError:
        raise InputError(
            f"{settings.backbone} is a {found.get('model_type')}, not a plain ViT or DINOv2. For other backbones use "
            "timm/NAME."
        ) from None


def _pretrained(settings: ModelConfig, **options: Any) -> Any:
    if settings.weights_backbone not in (None, "DEFAULT"):
        raise InputError(
            f"{settings.backbone} comes with its own weights. Remove model.weights_backbone, or set it to random."
        )
    # transformers' optional kernels are code from the Hub, and do not run on XLA.
    return _from_pretrained(transformers.AutoModel, settings, use_safetensors=True, use_kernels=False, **options)


def _from_pretrained(cls: Any, settings: ModelConfig, **options: Any) -> Any:
    request = partial(cls.from_pretrained, settings.backbone_name, trust_remote_code=False, **options)
    return download(str(settings.backbone), request, _WAY_OUT)
