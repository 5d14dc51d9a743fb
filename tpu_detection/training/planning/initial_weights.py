"""Read the weights that `--weights` names, and what they tell of their model. Nothing in them is run."""

import argparse
import io
import json
import logging
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from tpu_detection.config import ModelConfig, parse_config
from tpu_detection.config.families.registry import MODELS
from tpu_detection.config.model import IMAGENET, RESNETS
from tpu_detection.config.nested import Settings
from tpu_detection.credentials import cause_of
from tpu_detection.data.identity.history import METADATA_KEY, History
from tpu_detection.data.splitting.saved_split import history_in
from tpu_detection.errors import InputError
from tpu_detection.export.manifest import MANIFEST as EXPORT_MANIFEST
from tpu_detection.export.manifest import ExportManifest
from tpu_detection.models.build import build_model
from tpu_detection.models.downloads import download, read_url
from tpu_detection.models.transfer import COUNTER
from tpu_detection.runs import checkpoint
from tpu_detection.runs.load import read_weights
from tpu_detection.runs.transformers_folder import find_transformers_folder
from tpu_detection.storage.location import Location
from tpu_detection.storage.refusals import lacks_rights
from tpu_detection.storage.versioned_json import read_versioned

logger = logging.getLogger(__name__)

_FILES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors")
_WRAPPERS = ("model", "state_dict", "model_state_dict", "model_state")
"""The keys under which training scripts keep the state dict."""
_EXPORTED = "weights.pth"
_LEAST_LIKENESS = 0.75
_CHECK_THE_URL = "Check the address and the connection, then try again."
_SAVE_IT = "Save it with torch.save(model.state_dict(), path)."


@dataclass(frozen=True)
class FirstWeights:
    source: str
    state: Mapping[str, Tensor]
    classes: tuple[str, ...] | None = None
    model: Settings | None = None
    """The `model` section that they were trained with. A bare file does not say."""
    data: Settings | None = None
    """How that run prepared its images."""
    history: History = field(default_factory=History)


def read_first_weights(text: str) -> FirstWeights:
    place = Location.of(text)
    if find_transformers_folder(place):
        return _from_checkpoint(place)
    is_web = place.text.lower().startswith(("http://", "https://"))
    if not is_web and place.name in (checkpoint.WEIGHTS, _EXPORTED, EXPORT_MANIFEST):
        place = place.parent if {checkpoint.MANIFEST, EXPORT_MANIFEST} & {*place.parent.names()} else place
    is_file = is_web or (place.name.lower().endswith(_FILES) if place.is_remote else place.path.is_file())
    if is_file:
        state, history = _read_state(place, is_web)
        return FirstWeights(str(place), state, history=history)
    if EXPORT_MANIFEST in place.names():
        return _from_export(place)
    return _from_checkpoint(place)


def _from_checkpoint(place: Location) -> FirstWeights:
    folder, manifest, state = read_weights(place)
    model = manifest.config.model
    base = model.named_weights or (IMAGENET if model.pretrained else None)
    section = model.model_dump(mode="json", exclude_none=True, exclude={"weights", "weights_backbone", "num_classes"})
    data = {"tile": manifest.config.data.tile or None}
    source = str(folder if manifest.step else place)  # The Hub's cache would tell the user nothing.
    return FirstWeights(source, state, manifest.classes, section | {"base_weights": base}, data, history_in(folder))


def recognise(weights: FirstWeights, stated: Settings) -> Settings:
    """The `model` section, among those that agree with `stated`, whose layers are most like those of a bare file."""
    shapes = _shapes(weights.state)
    is_frozen = not any(key.startswith("backbone.") and COUNTER in key for key in weights.state)

    def likeness(section: Settings) -> float:
        with torch.device("meta"):
            own = _shapes(build_model(parse_config({"model": section}, "The model"), 2).state_dict())
        return (len(own & shapes) + len(dict(own).keys() & dict(shapes).keys())) / 2 / max(len(own), len(shapes))

    sections = [each | {"weights": "./file"} for each in _candidates(stated, is_frozen)]
    best, score = max(((each, likeness(each)) for each in sections), key=lambda pair: pair[1], default=({}, 0))
    if "name" not in stated:
        if score < _LEAST_LIKENESS:
            raise InputError(
                f"{weights.source} is like none of torchvision's detectors. Name its model with --model, or pass the "
                "model to tpu_detection.train. For a classifier's weights, set model.weights_backbone."
            )
        logger.info(
            "%s has the layers of %s.", weights.source, " ".join(filter(None, [best["name"], best["backbone"]]))
        )
    return best or {"base_weights": IMAGENET if is_frozen else None}


def _candidates(stated: Settings, is_frozen: bool) -> Iterator[Settings]:
    """torchvision's own builders come first, and so win a tie."""
    for name, kind in sorted(MODELS.items(), key=lambda item: item[1].takes_backbone):
        if stated.get("name", name) == name and not stated.get("backbone"):
            # Where norms stay trainable, the base can change the layers' widths.
            bases = [IMAGENET if is_frozen else None] if kind.frozen_norm else [IMAGENET, None]
            for backbone in RESNETS if kind.takes_backbone else [None] if kind.backbone else []:
                yield from ({"name": name, "backbone": backbone, "base_weights": base} for base in bases)


def _shapes(state: Mapping[str, Tensor]) -> set[tuple[str, torch.Size]]:
    return {(key, value.shape) for key, value in state.items() if COUNTER not in key}


def _from_export(folder: Location) -> FirstWeights:
    manifest = read_versioned(folder / EXPORT_MANIFEST, ExportManifest, InputError)
    if not (built := manifest.architecture):
        raise InputError(
            f"{folder} is a {manifest.format} export, which cannot be trained further. Give its run, or an export "
            "with --format torchvision."
        )
    section = {
        key: built[key] for key in built.keys() & ModelConfig.model_fields.keys() - {"num_classes"} if built[key]
    }
    eps, kind = built.get("frozen_norm_eps"), MODELS[built["name"]]
    is_pretrained = eps is not None or built.get("imagenet_backbone")
    section["base_weights"] = kind.weights_without_eps if eps == 0 else IMAGENET if is_pretrained else None
    data = {"tile": manifest.data.tile or None}
    state, _ = _read_state(folder / _EXPORTED, is_web=False)
    return FirstWeights(str(folder), state, manifest.classes, section, data, history_in(folder))


def _read_state(file: Location, is_web: bool) -> tuple[dict[str, Tensor], History]:
    try:
        content = download(file.text, lambda: read_url(file.text), _CHECK_THE_URL) if is_web else file.read()
    except InputError:
        raise
    except (OSError, ValueError) as error:
        cause = cause_of(error, file.text)
        way_out = "Check your login or token" if lacks_rights(error) else "Check the path and the connection"
        raise InputError(f"Cannot read the weights {file}: {cause}. {way_out}, then try again.") from None
    found: Any
    try:
        if file.name.endswith(".safetensors"):
            found = safetensors.torch.load(content)
            metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__")
        else:
            # torchvision's training scripts save their arguments beside the weights.
            with torch.serialization.safe_globals([argparse.Namespace]):
                found = torch.load(io.BytesIO(content), "cpu", weights_only=True)
            metadata = getattr(found, "_metadata", None)
        stored = (metadata or {}).get(METADATA_KEY)
        history = History.from_dict(json.loads(stored)) if stored else History()
    except Exception as error:  # A damaged file raises many types.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise InputError(f"{file} holds Python objects, and loading those could run code. {_SAVE_IT}") from None
        if is_web:  # A server that states no length can break off unnoticed.
            raise InputError(
                f"The download of {file} is damaged, or holds no weights. Check that the address gives the file "
                "itself and not a web page, then try again."
            ) from None
        raise InputError(f"{file} is damaged, or holds no weights. Copy it again. {_SAVE_IT}") from error
    if isinstance(found, Mapping):
        found = next((found[key] for key in _WRAPPERS if isinstance(found.get(key), Mapping)), found)
    pairs = found.items() if isinstance(found, Mapping) else ()
    if not (state := {key: value for key, value in pairs if isinstance(key, str) and isinstance(value, Tensor)}):
        raise InputError(f"{file} holds no state dict. {_SAVE_IT}")
    # DistributedDataParallel, Lightning and torch.compile put a name in front.
    prefix = next((key.partition("backbone.")[0] for key in state if "backbone." in key), "")
    return {key.removeprefix(prefix): value for key, value in state.items()}, history
