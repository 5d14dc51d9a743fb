"""Turn a saved model into a `Detector`."""

import math
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor, nn

from tpu_detection.config import Config
from tpu_detection.core.specs import InputSpec
from tpu_detection.data.identity.history import History
from tpu_detection.errors import InputError
from tpu_detection.models.build import build_model, model_canvases
from tpu_detection.models.convert import as_detector
from tpu_detection.models.detector import BACKGROUND, Detector
from tpu_detection.runs.checkpoint import MANIFEST, WEIGHTS
from tpu_detection.runs.saved_model import SavedModel, open_saved
from tpu_detection.runtime.hosts import Hosts


def load(path: str | os.PathLike[str], *, model: nn.Module | None = None) -> Any:
    """Load the model of a run folder, a checkpoint or a folder that transformers saved, in evaluation mode.

    `model.class_names[label]` names a label, and `model.canvases` are those of training.

    model: for a run of `train(model=...)`, a model built as that one was. It gets the weights. Without it, the model
        is built from the run's config, on the CPU.
    """
    detector = restore(open_saved(path), model)
    if model is not None:
        model.eval()
    return detector.eval()


def with_saved_weights(path: str | os.PathLike[str], hosts: Hosts, given: nn.Module | None) -> Detector:
    """Restore the model on every host. Only the first needs to see the folder."""
    return restore(hosts.on_first(lambda: open_saved(path)), given)


def require_config(saved: SavedModel) -> Config:
    if saved.config is None:
        raise InputError(
            f"{saved.source} holds no checkpoint, but an export, which cannot be loaded as a model or exported again. "
            "Give its run instead. `predict` and `evaluate` take any export, and --weights a torchvision or "
            "transformers one."
        )
    return saved.config


def restore(saved: SavedModel, given: nn.Module | None = None) -> Detector:
    """Return the saved model, or `given` with the saved weights, and note on it how it was trained."""
    config, folder = require_config(saved), saved.location
    if given is not None:
        model = as_detector(given)
    elif saved.built is not None:
        model = saved.built
    else:
        num_keypoints = len(saved.keypoints.names) if saved.keypoints else None
        model = build_model(config, len(saved.classes) + 1, num_keypoints=num_keypoints, load_weights=False)
    if misfit := _first_misfit(model.state_dict(), saved.state):
        raise InputError(
            f"{folder / WEIGHTS} does not fit the model in {MANIFEST}: {misfit}. Take both from one run, unedited."
            if given is None
            else f"The weights in {saved.source} do not fit this model: {misfit}. Build it as for training."
        )
    if given is not None and (change := _first_change(model.inputs, config.model.inputs)):
        raise InputError(
            f"This model resizes or normalises images differently from the one in {saved.source}: {change}. Build it "
            "as for training. To try another size on purpose, change the model after loading it."
        )
    follow_resampling(model, config)
    if model is not saved.built:
        model.load_state_dict(saved.state)
    notes = {
        "class_names": [BACKGROUND, *saved.classes],
        "canvases": model_canvases(config),
        "canvas_fallback": True,
        "trained_data": config.data.model_dump(exclude_none=True),
        "trained_images": None if saved.history == History() else saved.history.to_dict(),
        "trained_scale": saved.scale and tuple(saved.scale),
        "trained_thresholds": saved.thresholds and asdict(saved.thresholds),
        "trained_tile": config.data.tile or None,
        "trained_checkpoint": folder.text if folder.is_remote else str(folder.path.resolve()),
    }
    for each in [model] if given is None else [model, given]:
        vars(each).update(notes)
    return model


def follow_resampling(model: Detector, config: Config) -> None:
    """Make a passed model resample as its run does. The code that built it for an earlier release now gives another."""
    if model.inputs.resampling != (trained := config.model.inputs.resampling):
        model.inputs = replace(model.inputs, resampling=trained)


def _first_misfit(own: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> str | None:
    for key in [*own, *saved]:
        if key not in own or key not in saved:
            return f"{key} is only in the {'model' if key in own else 'checkpoint'}"
        if own[key].shape != saved[key].shape:
            return f"{key} was {list(saved[key].shape)} and is now {list(own[key].shape)}"
    return None


def _first_change(own: InputSpec, trained: InputSpec) -> str | None:
    """Describe the first setting of inference that differs. A mean that was rounded to float32 does not."""

    def used(spec: InputSpec) -> dict[str, tuple[float, ...]]:
        sizes = {} if spec.fixed_size else {"min_size": spec.min_sizes[-1:], "max_size": (spec.max_size,)}
        return {"fixed_size": spec.fixed_size or (), **sizes, "mean": spec.mean, "std": spec.std}

    for (name, now), then in zip(used(own).items(), used(trained).values(), strict=False):
        if len(now) != len(then) or not all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(now, then, strict=True)):
            before, after = (", ".join(map(str, each)) or "None" for each in (then, now))
            return f"{name} was {before} and is now {after}"
    return None
