"""The published sizes of the DETRs: their layers, and the settings that their authors trained them with."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tpu_detection.config.families.family import ModelType, OptimizerRecipe
from tpu_detection.config.nested import flattened


class Size(NamedTuple):
    """One line of `SIZES`. What it leaves out is as in the model that it is a size of."""

    repository: str
    layers: Mapping[str, Any]
    """The arguments of transformers' config class that differ from its defaults."""
    optimizer: OptimizerRecipe = {}  # noqa: RUF012
    trains_whole_backbone: bool | None = None
    """True trains the stem and the batch norms too, and False freezes them."""
    side: int | None = None

    def applied_to(self, name: str, model: ModelType) -> ModelType:
        if (whole := self.trains_whole_backbone) is not None:
            training = {**model.training, "freeze_backbone_batch_norms": not whole}
            model = replace(model, training=training, trainable_stages=model.backbone_stages - (not whole))
        if side := self.side:
            model = replace(model, inputs=replace(model.inputs, min_size=side, max_size=side, fixed_size=(side, side)))
        optimizer, weights = model.optimizer | self.optimizer, f"hf://{self.repository}"
        return replace(model, size_of=name, layers=self.layers, optimizer=optimizer, hub_weights=weights)


def _detr(depth: int, **backbone: int) -> dict[str, Any]:
    return {"backbone_config": {"backbone": f"resnet{depth}", **backbone}}


def _small_rt_detr(depths: list[int], decoder_layers: int) -> dict[str, Any]:
    backbone = {"depths": depths, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    encoder = {"encoder_in_channels": [128, 256, 512], "hidden_expansion": 0.5}
    return {"backbone_config": backbone, "decoder_layers": decoder_layers} | encoder


def _large_rt_detr(depths: list[int]) -> dict[str, Any]:
    return {"backbone_config": {"depths": depths, "layer_type": "bottleneck"}, "decoder_layers": 6}


def _d_fine(stem: list[int], inner: list[int], outer: list[int], blocks: list[int], depth: int) -> dict[str, Any]:
    """Describe a D-FINE by the channels of its HGNetV2, the blocks of each stage and the layers of a block."""
    backbone = {
        "stem_channels": [3, *stem],
        "stage_in_channels": [stem[-1], *outer[:-1]],
        "stage_mid_channels": inner,
        "stage_out_channels": outer,
        "hidden_sizes": outer,
        "stage_num_blocks": blocks,
        "stage_numb_of_layers": [depth] * 4,
        "use_learnable_affine_block": depth < 6,
    }
    return {"backbone_config": backbone, "encoder_in_channels": outer[1:], "decoder_n_points": [3, 6, 3]}


def rf_detr_layers(side: int, decoder_layers: int, patch: int = 16, windows: int = 2, **others: Any) -> dict[str, Any]:
    """Describe an RF-DETR. side: of the images that its position embedding was trained for."""
    stages = [2, 5, 8, 11] if patch == 14 else [3, 6, 9, 12]
    backbone = {"image_size": side, "patch_size": patch, "num_windows": windows, "out_indices": stages}
    return {"backbone_config": backbone, "decoder_layers": decoder_layers, "decoder_n_points": 2} | others


def _rates(lr: float, backbone: float, **decays: Any) -> OptimizerRecipe:
    return OptimizerRecipe(lr=lr, backbone_lr_scale=backbone, **decays)  # type: ignore[typeddict-item]


_WIDE = {"encoder_hidden_dim": 384, "encoder_ffn_dim": 2048, "decoder_in_channels": [384] * 3}
_R18, _R34 = _small_rt_detr([2, 2, 2, 2], 3), _small_rt_detr([3, 4, 6, 3], 4)
_R50, _R101 = _large_rt_detr([3, 4, 6, 3]), _large_rt_detr([3, 4, 23, 3]) | _WIDE

_S = _d_fine([16, 16], [16, 32, 64, 128], [64, 256, 512, 1024], [1, 1, 2, 1], 3)
_S |= {"decoder_layers": 3, "depth_mult": 0.34, "hidden_expansion": 0.5, "encoder_hidden_dim": 256}
_N = _S | {"backbone_config": _S["backbone_config"] | {"out_indices": [3, 4]}, "feat_strides": [16, 32]}
_N |= {"encoder_in_channels": [512, 1024], "encoder_hidden_dim": 128, "encoder_ffn_dim": 512, "encode_proj_layers": [1]}
_N |= {"depth_mult": 0.5, "hidden_expansion": 0.34, "d_model": 128, "decoder_in_channels": [128, 128]}
_N |= {"decoder_ffn_dim": 512, "num_feature_levels": 2, "decoder_n_points": [6, 6]}
_M = _d_fine([24, 32], [32, 64, 128, 256], [96, 384, 768, 1536], [1, 1, 3, 1], 4)
_M |= {"decoder_layers": 4, "depth_mult": 0.67}
_L = _d_fine([32, 48], [48, 96, 192, 384], [128, 512, 1024, 2048], [1, 1, 3, 1], 6)
_X = _d_fine([32, 64], [64, 128, 256, 512], [128, 512, 1024, 2048], [1, 2, 5, 2], 6) | _WIDE | {"reg_scale": 8.0}

SIZES = {
    "detr": {
        "resnet50": Size("facebook/detr-resnet-50", _detr(50)),
        "resnet50_dc5": Size("facebook/detr-resnet-50-dc5", _detr(50, output_stride=16)),
        "resnet101": Size("facebook/detr-resnet-101", _detr(101)),
        "resnet101_dc5": Size("facebook/detr-resnet-101-dc5", _detr(101, output_stride=16)),
    },
    "rt_detr_v2": {
        "r18": Size("PekingU/rtdetr_v2_r18vd", _R18, _rates(1e-4, 1.0), True),
        "r34": Size("PekingU/rtdetr_v2_r34vd", _R34, _rates(1e-4, 0.5, bias_weight_decay=0.0), True),
        "r50": Size("PekingU/rtdetr_v2_r50vd", _R50, _rates(1e-4, 0.1), False),
        "r101": Size("PekingU/rtdetr_v2_r101vd", _R101, _rates(1e-4, 0.01), False),
    },
    "d_fine": {
        "nano": Size("ustc-community/dfine-nano-coco", _N, _rates(8e-4, 0.5, bias_weight_decay=0.0), True),
        "small": Size("ustc-community/dfine-small-coco", _S, _rates(2e-4, 0.5, bias_weight_decay=0.0), True),
        "medium": Size("ustc-community/dfine-medium-coco", _M, _rates(2e-4, 0.1, bias_weight_decay=0.0), True),
        "large": Size("ustc-community/dfine-large-coco", _L, _rates(2.5e-4, 0.05, weight_decay=1.25e-4), False),
        "xlarge": Size("ustc-community/dfine-xlarge-coco", _X, _rates(2.5e-4, 0.01, weight_decay=1.25e-4), False),
    },
    "rf_detr": {
        "nano": Size("Roboflow/rf-detr-nano", rf_detr_layers(384, 2), side=384),
        "small": Size("Roboflow/rf-detr-small", rf_detr_layers(512, 3), side=512),
        "base": Size("Roboflow/rf-detr-base", rf_detr_layers(518, 3, patch=14, windows=4), side=560),
        "medium": Size("Roboflow/rf-detr-medium", rf_detr_layers(576, 4), side=576),
        "large": Size("Roboflow/rf-detr-large", rf_detr_layers(704, 4), side=704),
    },
}
"""Each size is the model `NAME_SIZE`."""

_TELLING = {"decoder_layers", "encoder_hidden_dim"} | {
    f"backbone_config.{key}"
    for key in ("backbone", "output_stride", "depths", "layer_type", "stage_mid_channels", "image_size", "patch_size")
}
"""The keys that tell the sizes apart. Fine-tuning and converting leave them as they are."""


def with_sizes(models: Mapping[str, ModelType]) -> dict[str, ModelType]:
    """Return the models, and after them their sizes."""
    sizes = ((name, suffix, size) for name in models for suffix, size in SIZES[name].items())
    return {**models, **{f"{name}_{suffix}": size.applied_to(name, models[name]) for name, suffix, size in sizes}}


def published_size(name: str, architecture: Mapping[str, Any], weights: str | None = None) -> str | None:
    """Return the name of the size of the model `name` that has these weights, or else these layers."""
    given, likeness = dict(flattened(architecture)), {}
    for suffix, size in SIZES.get(name, {}).items():
        if weights == f"hf://{size.repository}":
            return f"{name}_{suffix}"
        marks = {key: value for key, value in flattened(size.layers) if key in _TELLING}
        if all(given.get(key) == value for key, value in marks.items()):
            likeness[f"{name}_{suffix}"] = len(marks)
    return max(likeness, key=likeness.__getitem__, default=None)
