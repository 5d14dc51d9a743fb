"""Read and write what transformers' `save_pretrained` makes, in a folder or on the Hugging Face Hub."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from tpu_detection.config import ModelConfig
from tpu_detection.errors import InputError
from tpu_detection.extras import require_extra
from tpu_detection.models.detector import Detector
from tpu_detection.models.detr.base import SetDetector
from tpu_detection.models.detr.convert import SUPPORTED, class_names, settings_of, to_transformers
from tpu_detection.models.detr.stock_classes import auto_class, name_of

logger = logging.getLogger(__name__)

CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"


def read_settings(folder: Path, source: str) -> tuple[ModelConfig, list[str]]:
    """Return the settings and the classes in the JSON files of `save_pretrained`. source: what the user called it."""
    declared = _read_json(folder / CONFIG)
    model_type, kinds = str(declared.get("model_type")), declared.get("architectures")
    if not (name := name_of(model_type, kinds or ["ForObjectDetection"])):
        raise InputError(f"{source} is a {kinds[0] if kinds else f'model of the type {model_type!r}'}. {SUPPORTED}")
    if "auto_map" in declared:
        raise InputError(f"{source} needs code of its own (auto_map in {CONFIG}), which is never run. {SUPPORTED}")
    require_extra("transformers", source, "transformers")
    import transformers

    from tpu_detection.models.detr.processor import processor_class

    advice = f"Check its {CONFIG} and {PROCESSOR}."
    if declared.get("backbone") and not (declared.get("backbone_config") or declared.get("use_timm_backbone", True)):
        advice = "Its backbone is described on the Hub. Check the connection, or save it again with transformers 5."
    with _loading(source, advice):
        config, processor = transformers.CONFIG_MAPPING[model_type].from_dict(_with_timm_config(declared)), None
        if (folder / PROCESSOR).is_file():
            processor = processor_class(config.model_type).from_dict(_read_json(folder / PROCESSOR))
        settings = settings_of(name, config, processor)
        classes = class_names(config)
    if processor is None:
        logger.info("%s has no %s, so it gets the usual image size and mean of a %s.", source, PROCESSOR, name)
    return settings, classes


def read_saved(folder: Path, source: str, repository: str | None = None) -> tuple[ModelConfig, Any]:
    """Return the settings and the stock model that `save_pretrained` wrote. Code that comes with them is never run.

    source: what the user called it. repository: where its weights are, if `folder` has only the JSON files yet.
    """
    settings, classes = read_settings(folder, source)
    from tpu_detection.models.detr.architecture import stock_config

    architecture = settings.options.model_dump()["architecture"]
    advice = "Check the connection." if repository else "Check that it is whole. A clone needs `git lfs pull`."
    with _loading(source, advice):
        stock, report = auto_class(settings.name).from_pretrained(
            repository or folder,
            config=stock_config(settings.name, architecture, classes, settings.inputs.channels),
            dtype=torch.float32,
            trust_remote_code=False,
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    if unfit := sorted([*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])]):
        raise InputError(
            f"The weights in {source} do not fit its {CONFIG}: {unfit[0]} is missing or of another shape. Take both "
            "from one `save_pretrained`, unedited."
        )
    return settings, stock


def require_processor(folder: Path, source: str) -> None:
    if not (folder / PROCESSOR).is_file():
        raise InputError(
            f"{source} has no {PROCESSOR}, which says how its images were resized and normalised. Save the image "
            "processor of its training beside it, with processor.save_pretrained. `train --weights` needs none."
        )


def write_saved(model: Detector, folder: Path) -> None:
    """Save the model and its image processor in transformers' format."""
    from tpu_detection.models.detr.processor import processor_for

    assert isinstance(model, SetDetector)
    with _quiet():
        to_transformers(model).save_pretrained(folder)
    processor_for(model.config.model_type, model.inputs, model.resize_rule).save_pretrained(folder)


def _with_timm_config(declared: dict[str, Any]) -> dict[str, Any]:
    """Describe a timm backbone as transformers 5 does. It would ask the Hub about the form of versions 4.41 to 4.57."""
    arguments = dict(declared.get("backbone_kwargs") or {})
    if declared.get("backbone_config") or not (arguments and declared.get("use_timm_backbone", True)):
        return declared
    if unknown := sorted(arguments.keys() - {"in_chans", "num_channels", "out_indices", "output_stride"}):
        raise InputError(f"A timm backbone with {unknown[0]} in backbone_kwargs is not supported. Use one without it.")
    backbone = {"model_type": "timm_backbone", "backbone": declared.get("backbone") or "resnet50"}
    backbone["num_channels"] = arguments.pop("in_chans", declared.get("num_channels", 3))
    if declared.get("dilation"):
        backbone["output_stride"] = 16
    return declared | {"backbone": None, "backbone_kwargs": None, "backbone_config": backbone | arguments}


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {file}: {error}. Copy it again.") from error


@contextmanager
def _loading(source: str, advice: str) -> Iterator[None]:
    try:
        with _quiet():
            yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    except Exception as error:  # transformers, its validators and the Hub's client have classes of their own.
        raise InputError(f"Cannot load {source}: {error}\n{advice}") from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide transformers' progress bar, and its table of the keys that we check ourselves."""
    from transformers.utils import logging as their_logging

    level, has_bars = their_logging.get_verbosity(), their_logging.is_progress_bar_enabled()
    their_logging.set_verbosity_error()
    their_logging.disable_progress_bar()
    try:
        yield
    finally:
        their_logging.set_verbosity(level)
        if has_bars:
            their_logging.enable_progress_bar()
