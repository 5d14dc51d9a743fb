"""Build these detectors from a config, and convert them from and to transformers' own."""

import importlib
import itertools
from typing import TYPE_CHECKING, Any

from torch import nn

from tpu_detection.config import ModelConfig, parse_config
from tpu_detection.config.families.detr import FAMILY, DetrOptions
from tpu_detection.config.families.detr_sizes import published_size
from tpu_detection.config.families.family import LabelSpace
from tpu_detection.config.families.registry import base_name
from tpu_detection.errors import InputError
from tpu_detection.extras import require_extra
from tpu_detection.models.backbones.freezing import freeze_stages
from tpu_detection.models.convert import require_faithful_copy
from tpu_detection.models.detector import BACKGROUND
from tpu_detection.models.detr.base import SetDetector
from tpu_detection.models.detr.changes import require_plain_layers
from tpu_detection.models.detr.stock_classes import name_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_CLASSES = {"detr": "detr.Detr", "rt_detr_v2": "rt_detr.RtDetr", "d_fine": "d_fine.DFine", "rf_detr": "rf_detr.RfDetr"}
_CLASSES["rf_detr_seg"] = "rf_detr_seg.RfDetrSeg"
SUPPORTED = "transformers' DETR, RT-DETRv2, D-FINE and RF-DETR for object detection, and RF-DETR-Seg, are supported."
_COPIED_HEADS = ("class_embed", "bbox_embed")
"""RT-DETR and D-FINE list their decoder's heads once more at the top."""


def from_transformers(model: "PreTrainedModel", processor: Any = None) -> Any:
    """Return a static float32 CPU copy of a DETR, RT-DETRv2, D-FINE, RF-DETR or RF-DETR-Seg.

    Its class 0 becomes label 1.

    processor: its image processor, which says how images are resized and normalised. Without one, the copy does what
        that kind of model usually does.
    """
    config = getattr(model, "config", None)
    if not (name := name_of(getattr(config, "model_type", None), (cls.__name__ for cls in type(model).__mro__))):
        raise InputError(f"A {type(model).__name__} cannot be converted. {SUPPORTED}")
    if processor is not None and not hasattr(processor, "do_resize"):
        raise InputError(f"processor is a {type(processor).__name__}. Pass AutoImageProcessor.from_pretrained(...).")
    from tpu_detection.models.detr import architecture

    settings, classes = settings_of(name, config, processor), class_names(config)
    stock = architecture.stock_model(settings.name, _stock_config(settings, classes))
    _require_same_layers(model, stock)
    require_plain_layers(model)
    stock.load_state_dict(model.state_dict())
    _copy_modes(model, stock, {name: name for name, _ in _parts(stock)})
    ours = _adopt(stock, settings)
    ours.class_names, ours.training = [BACKGROUND, *classes], model.training
    return ours


def to_transformers(model: nn.Module) -> Any:
    """Return a copy of one of our DETRs as transformers' own class, with its class names."""
    if not isinstance(model, SetDetector):
        raise InputError(f"A {type(model).__name__} has no counterpart in transformers. {SUPPORTED}")
    from tpu_detection.models.detr import architecture

    name = model.model_name
    require_faithful_copy(model, _our_class(name), f"transformers' {name}")
    require_plain_layers(model)
    classes = model.class_names[1:] or class_names(model.config)
    if len(classes) != model.config.num_labels:
        raise InputError(f"class_names must be the background and then {model.config.num_labels} names. Set it so.")
    config = architecture.stock_config(name, architecture.describe(model.config), classes, model.inputs.channels)
    stock = architecture.stock_model(name, config)

    def our_name(theirs: str) -> str:
        is_copy = theirs.startswith(_COPIED_HEADS) and not model.stock_heads
        return f"decoder.{theirs}" if is_copy else theirs.removeprefix("model.").removeprefix("model.")

    state = model.state_dict()
    try:
        stock.load_state_dict({key: state[our_name(key)].cpu() for key in stock.state_dict()})
    except (KeyError, RuntimeError) as error:
        raise InputError(f"The model's layers are no longer those of a {name}: {error}. Put them back.") from error
    _copy_modes(model, stock.train(model.training), {name: our_name(name) for name, _ in _parts(stock)})
    return stock


def build_with_transformers(settings: ModelConfig, labels: LabelSpace, load_weights: bool) -> SetDetector:
    """Build a DETR with random weights. Pretrained ones are always at `weights_place`, which the trainer loads."""
    require_extra("transformers", settings.name, "transformers")
    from tpu_detection.models.detr import architecture

    names = [str(label) for label in range(1, labels.num_classes)]
    model = _adopt(architecture.stock_model(settings.name, _stock_config(settings, names)), settings)
    _freeze_stages(model, settings)
    return model.train()


def settings_of(name: str, config: Any, processor: Any) -> ModelConfig:
    """Return the `model` section for a transformers config and its image processor, if there is one."""
    from tpu_detection.models.detr.architecture import describe
    from tpu_detection.models.detr.processor import options_of, resampling_of

    options = {} if processor is None else options_of(processor, FAMILY.models[name].inputs)
    architecture, channels = describe(config), getattr(config.backbone_config, "num_channels", 3)
    architecture["backbone_config"].pop("num_channels", None)
    section = {"name": name, "in_channels": None if channels == 3 else channels}
    section["options"] = options | {"architecture": architecture}
    settings = parse_config({"model": section}, f"The image processor of this {name}").model
    usual = settings.usual_resampling
    return settings.model_copy(update={"resampling": usual if processor is None else resampling_of(processor, usual)})


def class_names(config: Any) -> list[str]:
    if unused := sorted(config.id2label.keys() - range(config.num_labels)):
        raise InputError(
            f"id2label names the class {unused[0]} ({config.id2label[unused[0]]!r}), but the model's outputs are 0 to "
            f"{config.num_labels - 1}. Number the classes from 0, as they were in training."
        )
    return [str(config.id2label[row]) for row in range(config.num_labels)]


def take_over(stock: Any, settings: ModelConfig) -> SetDetector:
    """Return our model, made of the layers of a transformers model that nobody else uses."""
    model = _adopt(stock, settings)
    _freeze_stages(model, settings)
    model.class_names = [BACKGROUND, *class_names(stock.config)]
    return model


def _stock_config(settings: ModelConfig, classes: list[str]) -> Any:
    from tpu_detection.models.detr.architecture import stock_config

    assert isinstance(settings.options, DetrOptions)
    return stock_config(settings.name, settings.options.architecture or {}, classes, settings.inputs.channels)


def _our_class(name: str) -> type[SetDetector]:
    module, _, cls = _CLASSES[name].partition(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), cls)


def _adopt(stock: Any, settings: ModelConfig) -> SetDetector:
    options = settings.options
    assert isinstance(options, DetrOptions)
    model = _our_class(base_name(settings.name))(stock, settings.inputs, options.resize_rule)
    size = published_size(settings.name, options.architecture or {})
    model.optimizer_settings = FAMILY.models[size or settings.name].optimizer
    if (options.detections_per_img or 0) > model.detections_per_img:
        raise InputError(
            f"model.options.detections_per_img is {options.detections_per_img}, but the model has "
            f"{model.detections_per_img} queries. Lower it, or raise model.options.architecture.num_queries."
        )
    model.detections_per_img = options.detections_per_img or model.detections_per_img
    model.training_queries = getattr(options, "training_queries", None)
    model.score_threshold = options.score_thresh or 0.0
    return model


def _freeze_stages(model: SetDetector, settings: ModelConfig) -> None:
    """Freeze the early stages. The stem counts as the first stage, and a ViT is a single one."""
    kind, trainable = settings.type, settings.trainable_backbone_layers
    if trainable is None:
        trainable = kind.trainable_stages if settings.pretrained else kind.backbone_stages
    body = set(model.backbone_parameters())
    weights = [pair for pair in model.backbone.requires_grad_().named_parameters() if pair[1] in body]
    stages = [rf"\b(layer{number}|stages[._]{number - 1})\b" for number in range(1, kind.backbone_stages)]
    freeze_stages(weights, ["^", *stages], trainable)


def _require_same_layers(given: nn.Module, stock: nn.Module) -> None:
    """Refuse a model whose layers differ from its config's, since the copy is built from the config."""

    def outline(model: nn.Module) -> list[tuple[str, object]]:
        layers = [(name or "the model", type(each)) for name, each in model.named_modules(remove_duplicate=False)]
        return [*layers, *((name, each.shape) for name, each in model.state_dict().items())]

    for own, expected in itertools.zip_longest(outline(given), outline(stock)):
        if own != expected:
            raise InputError(
                f"{(own or expected)[0]} is not what the model's config describes. For other classes, pass id2label "
                "and ignore_mismatched_sizes=True to from_pretrained. Merge adapters first, and make other changes to "
                "the converted model."
            )


def _parts(model: nn.Module) -> list[tuple[str, Any]]:
    return [*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False)]


def _copy_modes(source: nn.Module, target: nn.Module, names: dict[str, str]) -> None:
    """Copy `requires_grad` and `training` flags. `names` maps each of the target's parts to its name in `source`."""
    parts = dict(_parts(source))
    for name, part in _parts(target):
        if (other := parts.get(names[name])) is not None:
            flag = "training" if isinstance(part, nn.Module) else "requires_grad"
            setattr(part, flag, getattr(other, flag))
