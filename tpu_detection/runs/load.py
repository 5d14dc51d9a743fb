"""A trained model, rebuilt from its checkpoint."""

import logging
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tpu_detection.config import Config
from tpu_detection.core.records import KeypointSchema
from tpu_detection.core.specs import InputSpec
from tpu_detection.data.splitting.saved_split import SavedSplit
from tpu_detection.errors import InputError
from tpu_detection.models.build import build_model, model_canvases
from tpu_detection.models.convert import as_detector
from tpu_detection.models.detector import BACKGROUND, Detector
from tpu_detection.models.detr.saved import CONFIG, require_processor
from tpu_detection.models.transformers_folder import find_transformers_folder, read_transformers_folder
from tpu_detection.runs.checkpoint import MANIFEST, WEIGHTS, Manifest, read_manifest, read_tensors
from tpu_detection.runs.checkpoint_store import find_checkpoints, read_latest
from tpu_detection.runtime.hosts import ONE_HOST, Hosts
from tpu_detection.storage.location import Location

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    model: Detector
    config: Config
    classes: tuple[str, ...]
    keypoints: KeypointSchema | None


def load(path: str | os.PathLike[str], *, model: nn.Module | None = None) -> Any:
    """The model of a run folder or one of its checkpoints, or one that transformers saved, in evaluation mode.

    `model.class_names[label]` names a label, and `model.canvases` are those of training.

    model: for a run of `train(model=...)`, a model built as that one was. It gets the weights. Without it, the model
        is built from the run's config, on the CPU.
    """
    return read_trained(path, model=model).model


def read_trained(path: str | os.PathLike[str], hosts: Hosts = ONE_HOST, model: nn.Module | None = None) -> Trained:
    saved = with_saved_weights(path, hosts, model)
    if model is not None:
        model.eval()
    saved.model.eval()
    return saved


def with_saved_weights(path: str | os.PathLike[str], hosts: Hosts, given: nn.Module | None) -> Trained:
    """Only the first host needs to see the folder."""
    folder, manifest, weights = hosts.on_first(lambda: read_weights_to_run(Location.of(path)))
    saved = rebuilt(folder, manifest, weights, given)
    images = hosts.on_first(lambda: _trained_images(folder))
    for each in [saved.model] if given is None else [saved.model, given]:
        vars(each)["trained_images"] = images
    return saved


def _trained_images(folder: Location) -> dict[str, Any] | None:
    """None if split.json is missing or damaged. That stops only what would score the model."""
    with suppress(InputError):
        return SavedSplit.read(folder).history.to_dict()
    return None


def rebuilt(
    folder: Location, manifest: Manifest, weights: dict[str, Tensor], given: nn.Module | None = None
) -> Trained:
    """The manifest's model, or `given`, with those weights."""
    config, keypoints = manifest.config, manifest.keypoints
    if given is None:
        num_keypoints = len(keypoints.names) if keypoints else None
        model = build_model(config, len(manifest.classes) + 1, num_keypoints=num_keypoints, load_weights=False)
    else:
        model = as_detector(given)
    if misfit := _first_misfit(model.state_dict(), weights):
        if given is not None:
            raise InputError(f"The weights in {folder} do not fit this model: {misfit}. Build it as for training.")
        raise InputError(
            f"{folder / WEIGHTS} does not fit the model in {MANIFEST}: {misfit}. Take both from one run, unedited."
        )
    if given is not None and (change := _first_change(model.inputs, config.model.inputs)):
        raise InputError(
            f"This model resizes or normalises images otherwise than {folder} was trained to: {change}. Build it as "
            "for training. To try another size on purpose, change the model after loading it."
        )
    model.load_state_dict(weights)
    notes = {
        "class_names": [BACKGROUND, *manifest.classes],
        "canvases": model_canvases(config),
        "canvas_fallback": True,
        "trained_data": config.data.model_dump(exclude_none=True),
        "trained_scale": manifest.scale and tuple(manifest.scale),
        "trained_tile": config.data.tile or None,
        "trained_checkpoint": folder.text if folder.is_remote else str(folder.path.resolve()),
    }
    for each in [model] if given is None else [model, given]:
        vars(each).update(notes)
    return Trained(model, config, manifest.classes, keypoints)


def _first_misfit(own: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> str | None:
    for key in [*own, *saved]:
        if key not in own or key not in saved:
            return f"{key} is only in the {'model' if key in own else 'checkpoint'}"
        if own[key].shape != saved[key].shape:
            return f"{key} was {list(saved[key].shape)} and is now {list(own[key].shape)}"
    return None


def _first_change(own: InputSpec, trained: InputSpec) -> str | None:
    """Of what inference uses. A mean that has been through float32 is still the same."""

    def used(spec: InputSpec) -> dict[str, tuple[float, ...]]:
        sizes = {} if spec.fixed_size else {"min_size": spec.min_sizes[-1:], "max_size": (spec.max_size,)}
        return {"fixed_size": spec.fixed_size or (), **sizes, "mean": spec.mean, "std": spec.std}

    for (name, now), then in zip(used(own).items(), used(trained).values(), strict=False):
        if len(now) != len(then) or not all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(now, then, strict=True)):
            before, after = (", ".join(map(str, each)) or "None" for each in (then, now))
            return f"{name} was {before} and is now {after}"
    return None


def read_weights_to_run(place: Location) -> tuple[Location, Manifest, dict[str, Tensor]]:
    """Further training learns whatever preprocessing it gets, but running the weights as they are needs their own."""
    folder, manifest, weights = read_weights(place)
    if not manifest.step and CONFIG in folder.names():
        require_processor(folder.path, place.text)
    return folder, manifest, weights


def read_weights(place: Location) -> tuple[Location, Manifest, dict[str, Tensor]]:
    """Of the checkpoint that `place` means, which it logs."""
    if saved := find_transformers_folder(place):
        return read_transformers_folder(place, saved)
    folder, (manifest, weights) = read_latest(find_checkpoints(place), _read)
    logger.info("Loaded step %d from %s.", manifest.step, folder)
    return folder, manifest, weights


def _read(folder: Location) -> tuple[Manifest, dict[str, Tensor]]:
    manifest = read_manifest(folder)
    return manifest, read_tensors(folder, manifest, WEIGHTS)
