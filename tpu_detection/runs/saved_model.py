"""Open whatever holds a model: a run, a checkpoint, an export, a model of transformers or a file of weights."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import Tensor

from tpu_detection.config import Config, DataConfig, ModelConfig
from tpu_detection.config.families.registry import MODELS
from tpu_detection.config.model import IMAGENET
from tpu_detection.core.records import KeypointSchema
from tpu_detection.core.scale import Scale
from tpu_detection.core.thresholds import Thresholds
from tpu_detection.data.identity.history import History
from tpu_detection.data.reading.remote import local_copy
from tpu_detection.data.splitting.saved_split import history_in
from tpu_detection.errors import InputError
from tpu_detection.exports import manifest as exports
from tpu_detection.exports.torchvision_format import STATE_DICT
from tpu_detection.models import transformers_folder
from tpu_detection.models.detector import Detector
from tpu_detection.runs import checkpoint
from tpu_detection.runs.checkpoint_store import CHECKPOINTS, find_checkpoints, read_latest
from tpu_detection.runs.weights_file import read_weights_file
from tpu_detection.storage.location import Location
from tpu_detection.wording import counted

logger = logging.getLogger(__name__)

Kind = Literal["checkpoint", "transformers", "export", "file"]
_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors")
_PARTS = (checkpoint.MANIFEST, checkpoint.WEIGHTS, exports.MANIFEST, STATE_DICT, "config.json", "pytorch_model.bin")
"""A user may give one of these files in place of its folder."""


@dataclass(frozen=True)
class SavedModel:
    """What a place holds. A bare file of weights tells nothing of its model, so most fields can be empty."""

    kind: Kind
    source: str
    """Where the user said that it is, as messages show it."""
    location: Location
    state: Mapping[str, Tensor] = field(default_factory=dict)
    classes: tuple[str, ...] = ()
    keypoints: KeypointSchema | None = None
    scale: Scale | None = None
    config: Config | None = None
    export: exports.ExportManifest | None = None
    built: Detector | None = None
    """The model itself, if reading the weights had to build it, as transformers' loader does."""
    history: History = field(default_factory=History)
    thresholds: Thresholds | None = None

    @property
    def model(self) -> dict[str, Any] | None:
        """Return the `model` settings that a run inherits when it starts from these weights."""
        if self.config:
            model, own = self.config.model, {"weights", "weights_backbone", "num_classes"}
            base = model.named_weights or (IMAGENET if model.pretrained else None)
            return model.model_dump(mode="json", exclude_none=True, exclude=own) | {"base_weights": base}
        if not (layers := self.export and self.export.architecture):
            return None
        eps, keys = layers.get("frozen_norm_eps"), ModelConfig.model_fields.keys() - {"num_classes"}
        base = IMAGENET if eps is not None or layers.get("imagenet_backbone") else None
        base = MODELS[layers["name"]].weights_without_eps if eps == 0 else base
        return {key: layers[key] for key in layers.keys() & keys if layers[key]} | {"base_weights": base}

    @property
    def data(self) -> dict[str, Any] | None:
        """Return the `data` settings that such a run inherits."""
        described = self.config or self.export
        return {"tile": described.data.tile or None} if described else None


def open_saved(place: str | os.PathLike[str], *, to_train: bool = False) -> SavedModel:
    """Read the model at a path or URL. No code that it holds is run.

    to_train: it gives a run's initial weights. Then a bare file will do, and so will a model without its image
        processor, since training learns whatever preprocessing it gets. An export must hold a state dict.
    """
    kind, found = identify(given := Location.of(place), to_train)
    if kind == "file" and not to_train:
        raise InputError(
            f"{found} is only a file of weights, which says nothing of its model and classes. Give the run or export "
            "folder that it came from. A lone file can start a new run, as --weights."
        )
    if kind == "file":
        state, history = read_weights_file(found)
        return SavedModel(kind, str(found), found, state, history=history)
    if kind == "transformers":
        saved = _open_transformers(given, found, to_train)
    elif kind == "export":
        saved = _open_export(found, to_train)
    else:
        _, saved = read_latest(find_checkpoints(found, or_file=to_train), _open_checkpoint)
    try:
        return replace(saved, history=history_in(saved.location))
    except InputError:
        if to_train:
            raise
        return saved  # A damaged split.json stops only what would score the model.


def identify(place: Location, to_train: bool = False) -> tuple[Kind, Location]:
    """Tell what is at a place, and in which folder or file, without loading it. The default is a checkpoint."""
    if folder := transformers_folder.download_hub_config(place):
        return "transformers", Location.of(folder)
    if place.is_web and to_train:
        return "file", place
    home = place.parent if place.name in _PARTS else place
    if transformers_folder.is_transformers_folder(names := home.names()) and place.name != STATE_DICT:
        return "transformers", Location.of(local_copy(home.text))
    if exports.MANIFEST in names:
        return "export", home
    if checkpoint.MANIFEST in names:
        return "checkpoint", home
    has_suffix = place.name.lower().endswith(_SUFFIXES) and CHECKPOINTS not in names
    is_file = has_suffix if place.is_remote else place.path.is_file() and (has_suffix or to_train)
    return "file" if is_file else "checkpoint", place


def _open_checkpoint(folder: Location) -> SavedModel:
    run = checkpoint.read_manifest(folder)
    state = checkpoint.read_tensors(folder, run, checkpoint.WEIGHTS)
    logger.info("Loaded step %d from %s.", run.step, folder)
    saved = SavedModel("checkpoint", str(folder), folder, state, run.classes, run.keypoints, run.scale, run.config)
    return replace(saved, thresholds=run.thresholds)


def _open_transformers(place: Location, folder: Location, to_train: bool) -> SavedModel:
    settings, model = transformers_folder.read_transformers_folder(place, folder.path)
    if not to_train:
        transformers_folder.require_processor(folder.path, str(place))
    # One of our own exports also says how its run prepared the images.
    own = exports.read_export_manifest(folder) if exports.MANIFEST in folder.names() else None
    if own:  # A processor's file cannot say that a model was trained without antialiasing.
        settings = settings.model_copy(update={"resampling": own.preprocessing.resampling})
        model.inputs = settings.inputs
    config, scale = Config(model=settings, data=own.data if own else DataConfig()), own.scale if own else None
    classes = tuple(model.class_names[1:])
    logger.info("Loaded a %s with %s from %s.", settings.name, counted(len(classes), "class", "classes"), place)
    state, built = model.state_dict(), None if to_train else model
    saved = SavedModel("transformers", str(place), folder, state, classes, scale=scale, config=config, built=built)
    return replace(saved, thresholds=own.thresholds if own else None)


def _open_export(folder: Location, to_train: bool) -> SavedModel:
    own = exports.read_export_manifest(folder)
    if to_train and not own.architecture:
        raise InputError(
            f"{folder} is a {own.format} export, which cannot be trained further. Give its run, or an export with "
            "--format torchvision."
        )
    state = read_weights_file(folder / STATE_DICT)[0] if to_train else {}
    saved = SavedModel("export", str(folder), folder, state, own.classes, own.keypoints, own.scale, export=own)
    return replace(saved, thresholds=own.thresholds)
