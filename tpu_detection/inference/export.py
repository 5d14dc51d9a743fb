"""Write a checkpoint for another runtime, and keep it only if it works there."""

import logging
import math
import os
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tpu_detection.config import Config, ModelConfig
from tpu_detection.config.families.registry import family_of
from tpu_detection.core.canvas import Size, canvases_holding
from tpu_detection.core.sampling import spread
from tpu_detection.core.specs import InputSpec
from tpu_detection.core.tiling import tile_grid
from tpu_detection.data.dataset import survey_dataset
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.pixels.images import ImageReader
from tpu_detection.data.splitting.saved_split import SPLIT_FILE, SavedSplit
from tpu_detection.errors import InputError
from tpu_detection.exports.destination import appearing_whole, check_destination
from tpu_detection.exports.formats import FORMATS, require_packages
from tpu_detection.exports.manifest import ExportJob, ExportManifest, Preprocessing
from tpu_detection.inference.batching import photo_canvases
from tpu_detection.inference.export_checks import Reference, sizes_for_each_canvas
from tpu_detection.inference.exported import OneAtATime, export_layout, export_predictor
from tpu_detection.inference.image_files import find_images
from tpu_detection.inference.video import is_video
from tpu_detection.machine.environment import restoring_variables
from tpu_detection.models.build import canvases_in_use
from tpu_detection.models.detector import Detector
from tpu_detection.process.progress import progress_bar
from tpu_detection.runs.load import require_config, restore
from tpu_detection.runs.saved_model import SavedModel, open_saved
from tpu_detection.storage.local_path import local_path

logger = logging.getLogger(__name__)

_CALIBRATION_IMAGES, _CHECKED_IMAGES = 100, 6


@restoring_variables()
def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str,
    data: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a model for another runtime into the folder `out`, and check that it detects the same there.

    It returns the content of export.json, with the export's `folder` and a list of `notes` on its use.

    model: a run folder, a checkpoint, or a model of transformers as a folder or hf://NAME.
    format: torchvision, transformers, pt2, onnx, stablehlo or litert.
    data: a labelled data set or a folder of images to check on. litert needs it, and calibrates on it.
    overwrite: whether to replace an export that is already in `out`.
    """
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"export takes the folder of a run or checkpoint, and not a {type(model).__name__}, whose changes in "
            "memory it would lose. For a model from `load`, pass model.trained_checkpoint."
        )
    if format not in FORMATS:
        raise InputError(f"There is no export format {format!r}. Use one of: {', '.join(FORMATS)}.")
    out = local_path(out, "out").resolve()
    manifest, notes = _write(open_saved(model), format, out, None if data is None else os.fspath(data), overwrite)
    return manifest.model_dump(mode="json") | {"folder": str(out), "notes": notes}


def _write(
    saved: SavedModel, format: str, out: Path, data: str | None, overwrite: bool
) -> tuple[ExportManifest, list[str]]:
    config, folder = require_config(saved), saved.location
    _check_format(config.model, format)
    require_packages(format, to_write=True)
    if format == "litert" and data is None:
        raise InputError("int8 is calibrated on images. Give --data: the training set, or a folder of similar images.")
    check_destination(out, overwrite)
    if not folder.is_remote and folder.path.resolve() == out:
        raise InputError(f"{out} is the model to export, and is never overwritten. Give --out a new folder.")
    model = restore(saved).eval()
    has_split = saved.kind == "checkpoint" or SPLIT_FILE in folder.names()
    split = SavedSplit.read(folder) if has_split else SavedSplit((), ())
    paths = [] if data is None else _image_paths(data, config, split)
    manifest = _describe(saved, config, model, format)
    model.score_threshold = 0.0  # The reader applies it, and so can choose another.
    images = list(_model_inputs(spread(paths, _CHECKED_IMAGES), manifest))
    reference = Reference(model, partial(export_layout, manifest), images, manifest.canvases)
    canvases = list(config.data.canvases or photo_canvases(model.inputs))
    samples, notes = spread(paths, _CALIBRATION_IMAGES), []

    def calibration_images() -> Iterator[np.ndarray]:
        shown = progress_bar("Calibrating", len(samples), "image", iterable=samples, leave=False)
        yield from _model_inputs(shown, manifest)

    with appearing_whole(out, overwrite) as draft:
        (draft / SPLIT_FILE).write_text(split.digests_only().to_json())
        job = ExportJob(model, config.model, manifest, draft, calibration_images(), _in_order(model.inputs, canvases))
        unquantized = FORMATS[format].write(job)
        manifest.write(draft)
        logger.info("Comparing the export's detections with the checkpoint's.")
        exported = export_predictor(draft, manifest.model_copy(update={"any_size": None}), 0.0)
        checked: dict[str, Any] = reference.require_same(OneAtATime(unquantized) if unquantized else exported)
        if unquantized:
            checked |= reference.require_similar(exported) | {"calibration_images": len(samples)}
            notes = _check_edge_tpu(manifest, checked, draft, out)
        if manifest.any_size:
            layout = partial(model.inputs.layout, canvases=canvases)
            as_predict = Reference(model, layout, images, sizes_for_each_canvas(layout, model.inputs.max_size))
            checked = as_predict.require_same(export_predictor(draft, manifest, 0.0)) | {"fixed_canvases": checked}
            notes.append(f"To try it, run: {shlex.join(['python', str(out / manifest.any_size.runner), 'IMAGE'])}")
        manifest.verification = checked | manifest.verification
        manifest.write(draft)
    if tile := manifest.data.tile:
        notes.append(f"It trained on tiles: give it at most {tile}x{tile} pixels at once. `predict` cuts the tiles.")
    if format == "transformers" and model.inputs.resampling.antialias != config.model.usual_resampling.antialias:
        notes.append(
            f"It trained on images resized {manifest.preprocessing.resize}. transformers' processor cannot do that, "
            "so resize the images yourself there. `predict` and `evaluate` follow export.json."
        )
    return manifest, notes


def _check_format(settings: ModelConfig, format: str) -> None:
    if not (offered := family_of(settings.name).exports):
        raise InputError(
            "This run's model was built in Python, and a run stores no code to export. tpu_detection.load(run, "
            "model=my_model) gives it its weights, and tpu_detection.to_torchvision or to_transformers converts one of "
            "our classes."
        )
    if format not in (usable := [name for name in offered if FORMATS[name].supports(settings)]):
        cause = "for other images than RGB" if settings.backbone_library == "torchvision" else f"on {settings.backbone}"
        subject = f"A model {cause}" if format in offered else settings.name
        raise InputError(f"{subject} has no {format} export. Use one of: {', '.join(usable)}.")


def _canvases(config: Config, format: str) -> list[Size]:
    """Return the export's canvases. The formats without a file for each also keep those of training."""
    general = config.canvases_for_any_image
    if format not in ("torchvision", "transformers"):
        return general
    own = canvases_in_use(config)
    return own + [size for size in general if not canvases_holding(size, own)]


def _in_order(inputs: InputSpec, canvases: list[Size]) -> list[Size]:
    """Return the canvases that `inputs.layout` may choose, in such an order that the first to hold an image wins."""
    defaults = inputs.default_canvases()
    if inputs.fixed_size:
        return [inputs.canvas(inputs.fixed_size, canvases)]
    ordered: list[Size] = []
    for canvas in sorted(canvases, key=math.prod) + defaults[:2]:
        # Every resized image fits the default landscape or portrait canvas, so only those parts of a canvas matter.
        usable = [(min(canvas[0], height), min(canvas[1], width)) for height, width in defaults[:2]]
        if not all(canvases_holding(size, ordered) for size in usable):
            ordered.append(canvas)
    return ordered


def _describe(saved: SavedModel, config: Config, model: Detector, format: str) -> ExportManifest:
    inputs = model.inputs
    return ExportManifest(
        format=format,
        task=config.model.task,
        classes=saved.classes,
        keypoints=saved.keypoints,
        canvases=_canvases(config, format),
        preprocessing=Preprocessing(
            color="RGB" if inputs.channels == 3 else "grey" if inputs.channels == 1 else "bands",
            tile=config.data.tile,
            min_size=inputs.min_sizes[-1],
            max_size=inputs.max_size,
            mean=inputs.mean,
            std=inputs.std,
            fixed_size=inputs.fixed_size,
            resize=_resize_in_words(inputs),
            resampling=inputs.resampling,
            normalized_by="runner" if format == "litert" else "model",
        ),
        score_threshold=model.score_threshold,
        thresholds=saved.thresholds,
        max_detections=model.outputs.max_detections,
        data=config.data,
        scale=saved.scale,
    )


def _resize_in_words(inputs: InputSpec) -> str:
    own = inputs.resampling
    rounded = (
        "rounded down" if own.rounding == "torchvision" else "the short side rounded and the long side rounded down"
    )
    size = "to fixed_size" if inputs.fixed_size else f"by min(min_size / short side, max_size / long side), {rounded}"
    return f"{size}; {own.filter}, {'with' if own.antialias else 'no'} antialiasing"


def _check_edge_tpu(manifest: ExportManifest, checked: dict[str, int], folder: Path, out: Path) -> list[str]:
    """Check the int8 stages against the Edge TPU's limits, and compile them. Return what to tell the user."""
    from tpu_detection.exports.litert import edge_tpu

    files = [each.file for each in manifest.files]
    manifest.edge_tpu = [edge_tpu.check(folder / file) for file in files]
    notes = [f"In int8 it finds {checked['matched_in_int8']} of the {checked['compared_in_int8']} best ones."]
    if checked["confident_detections"] < checked["compared_in_int8"]:
        notes.append("Few of them are confident, so that says little. Score the export with `evaluate`.")
    notes += edge_tpu.describe(manifest.edge_tpu, backbones=len(manifest.canvases))
    command = f"cd {shlex.quote(str(out))} && {shlex.join([edge_tpu.COMPILER, *files])}"
    compiled = edge_tpu.compile_stages(folder, files)
    return [*notes, f"For an Edge TPU, install Coral's compiler and run: {command}" if compiled is None else compiled]


def _model_inputs(paths: Iterable[Path], manifest: ExportManifest) -> Iterator[np.ndarray]:
    """Yield the images as the model saw them in training. For a tiled run, that is one tile of each."""
    reader = ImageReader(manifest.inputs.channels, manifest.data.pixel_range)
    for number, pixels in enumerate(map(reader.read, paths)):
        windows = [*tile_grid(pixels.shape[:2], manifest.data.tile or max(pixels.shape)).values()]
        left, top, right, bottom = windows[(number + len(windows) // 2) % len(windows)]
        yield pixels[top:bottom, left:right]


def _image_paths(data: str, config: Config, split: SavedSplit) -> list[Path]:
    """Return the run's training images if `data` is a labelled set, and otherwise all images in it."""
    options = ReadOptions.of(config.data, config.model.task == "keypoint")
    dataset = survey_dataset(data, replace(options, skip_bad_images=True), "quick")
    if dataset.splits:
        records, history = next(iter(dataset.splits.values())).records, split.history
        return [record.path for record in [r for r in records if history.side(r) != "held out"] or records]
    paths, faults = find_images([dataset.path])
    if not paths:
        raise InputError("\n".join(faults.values()))
    return [path for path in paths if not is_video(path)]
