"""`tpu-detection export`: write a checkpoint for another runtime, and keep it only if it works there."""

import importlib
import logging
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tpu_detection.commands.export_checks import Reference
from tpu_detection.config import ModelConfig
from tpu_detection.config.families.family import LabelSpace
from tpu_detection.config.families.registry import family_of
from tpu_detection.core.sampling import spread
from tpu_detection.core.scale import Scale
from tpu_detection.core.tiling import tile_grid
from tpu_detection.data.dataset import survey_dataset
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.pixels.bands import to_picture
from tpu_detection.data.pixels.images import ImageReader
from tpu_detection.data.splitting.saved_split import SPLIT_FILE, SavedSplit
from tpu_detection.errors import InputError
from tpu_detection.export import torchvision_format
from tpu_detection.export.destination import appearing_whole, check_destination
from tpu_detection.export.formats import ExportFormat, require_packages
from tpu_detection.export.graph import describe_file
from tpu_detection.export.manifest import ExportManifest, Preprocessing
from tpu_detection.inference.exported import export_predictor, runner_predictor
from tpu_detection.inference.image_files import find_images
from tpu_detection.inference.video import is_video
from tpu_detection.machine.environment import restoring_variables
from tpu_detection.models.build import COCO_KEYPOINTS, canvases_in_use
from tpu_detection.models.common.building import architecture_of
from tpu_detection.models.detector import Detector
from tpu_detection.models.detr.saved import write_saved
from tpu_detection.process.progress import progress_bar
from tpu_detection.runs.load import Trained, read_weights_to_run, rebuilt
from tpu_detection.storage.location import Location

logger = logging.getLogger(__name__)

_CALIBRATION_IMAGES, _CHECKED_IMAGES = 100, 6
_MOST_STAGE_ERROR = 0.5


@restoring_variables()
def run(checkpoint: str, format: ExportFormat, out: Path, *, data: str | None, overwrite: bool) -> None:
    source, stored, weights = read_weights_to_run(Location.of(checkpoint))
    _check_format(stored.config.model, format)
    require_packages(format, to_write=True)
    if format == "litert" and data is None:
        raise InputError("int8 is calibrated on images. Give --data: the training set, or a folder of similar images.")
    out = out.expanduser().resolve()
    check_destination(out, overwrite)
    if not source.is_remote and source.path.resolve() == out:
        raise InputError(f"{out} is the model to export, and is never overwritten. Give --out a new folder.")
    saved = rebuilt(source, stored, weights)
    saved.model.eval()
    # What transformers saved has no steps of ours, and no split.
    split = SavedSplit.read(source) if stored.step or SPLIT_FILE in source.names() else SavedSplit((), ())
    saved.model.trained_images = split.history.to_dict()
    paths = [] if data is None else _image_paths(data, saved, split)
    manifest = _describe(saved, format)
    saved.model.score_threshold = 0.0  # The reader applies it, and so can choose another.
    reference = Reference(saved.model, manifest, list(_model_inputs(spread(paths, _CHECKED_IMAGES), manifest)))

    with appearing_whole(out, overwrite) as folder:
        (folder / SPLIT_FILE).write_text(split.digests_only().to_json())
        if format == "litert":
            notes = _export_int8(saved.model, manifest, folder, spread(paths, _CALIBRATION_IMAGES), reference, out)
        else:
            _write_float(saved, manifest, folder)
            manifest.write(folder)
            logger.info("Running the export beside the checkpoint.")
            manifest.verification, notes = reference.require_same(export_predictor(folder, manifest, 0.0)), []
        manifest.write(folder)
    checked = manifest.verification
    before = "Before quantizing, it" if format == "litert" else "It"
    print(
        f"Wrote {out}. {before} gives {checked['matched']} of the checkpoint's {checked['detections']} detections",
        end="",
    )
    if tile := manifest.data.tile:
        notes.append(f"It trained on tiles: give it at most {tile}x{tile} pixels at once. `predict` cuts the tiles.")
    print(f" on {checked['images']} image(s).", *notes, sep="\n")


def _check_format(settings: ModelConfig, format: ExportFormat) -> None:
    subject, formats = settings.name, list(family_of(settings.name).exports)
    if format in formats and settings.backbone_library != "torchvision":
        subject, formats = (
            f"A model on {settings.backbone}",
            [each for each in formats if each not in ("torchvision", "litert")],
        )
    if format in formats and settings.inputs.channels != 3:
        subject, formats = "A model for other images than RGB", [each for each in formats if each != "litert"]
    if not formats:
        raise InputError(
            "This run's model was built in Python, and a run stores no code to export. tpu_detection.load(run, "
            "model=my_model) gives it its weights, and tpu_detection.to_torchvision or to_transformers converts one of "
            "our classes."
        )
    if format not in formats:
        raise InputError(f"{subject} has no {format} export. Use one of: {', '.join(formats)}.")


def _describe(saved: Trained, format: ExportFormat) -> ExportManifest:
    inputs = saved.model.inputs
    stretched: dict[str, Any] = {"fixed_size": inputs.fixed_size, "resize": "to fixed_size; bilinear, no antialiasing"}
    return ExportManifest(
        format=format,
        task=saved.config.model.task,
        classes=saved.classes,
        keypoints=saved.keypoints,
        canvases=canvases_in_use(saved.config),
        preprocessing=Preprocessing(
            color="RGB" if inputs.channels == 3 else "grey" if inputs.channels == 1 else "bands",
            tile=saved.config.data.tile,
            min_size=inputs.min_sizes[-1],
            max_size=inputs.max_size,
            mean=inputs.mean,
            std=inputs.std,
            **(stretched if inputs.fixed_size else {}),
            normalized_by="runner" if format == "litert" else "model",
        ),
        score_threshold=saved.model.score_threshold,
        max_detections=saved.model.outputs.max_detections,
        data=saved.config.data,
        scale=Scale(*saved.model.trained_scale) if saved.model.trained_scale else None,
    )


def _write_float(saved: Trained, manifest: ExportManifest, folder: Path) -> None:
    if manifest.format == "torchvision":
        keypoints = len(saved.keypoints.names) if saved.keypoints else COCO_KEYPOINTS
        manifest.architecture = architecture_of(saved.config.model, LabelSpace(len(saved.classes) + 1, keypoints))
        manifest.files = [torchvision_format.write(saved.model, saved.config.model.name, folder)]
        return
    if manifest.format == "transformers":
        write_saved(saved.model, folder)
        return
    writer = importlib.import_module(f"tpu_detection.export.{manifest.format}")
    manifest.files = [describe_file(saved.model, canvas, writer.SUFFIX) for canvas in manifest.canvases]
    for file in manifest.files:
        logger.info("Writing %s.", file.file)
        writer.write(saved.model, file.canvas, folder / file.file)


def _export_int8(
    model: Detector, manifest: ExportManifest, folder: Path, paths: Sequence[Path], reference: Reference, out: Path
) -> list[str]:
    """Returns what to tell the user."""
    from tpu_detection.export.litert import edge_tpu
    from tpu_detection.export.litert.writing import Stages

    stages = Stages(model, manifest)
    shown = progress_bar("Calibrating", len(paths), "image", iterable=paths, leave=False)
    stages.calibrate(map(to_picture, _model_inputs(shown, manifest)))
    stages.write(folder)
    manifest.write(folder)
    errors = stages.errors(folder)
    if not errors[worst := max(errors, key=errors.__getitem__)] <= _MOST_STAGE_ERROR:
        raise InputError(
            f"In int8, {worst} is {errors[worst]:.0%} off, so the export was not kept. Give --data like the images "
            "that the model trained on, or use a ResNet backbone."
        )
    checked = reference.require_same(runner_predictor(stages.in_float, 0.0))
    checked |= reference.require_similar(export_predictor(folder, manifest, 0.0))
    manifest.verification = checked | {"calibration_images": len(paths), "stage_errors": errors}

    files = [each.file for each in manifest.files]
    manifest.edge_tpu = [edge_tpu.check(folder / file) for file in files]
    notes = [f"In int8 it finds {checked['matched_in_int8']} of the {checked['compared_in_int8']} best ones."]
    if checked["confident_detections"] < checked["compared_in_int8"]:
        notes.append("Few of them are confident, so that says little. Score the export with `evaluate`.")
    notes += edge_tpu.describe(manifest.edge_tpu, backbones=len(manifest.canvases))
    command = f"cd {shlex.quote(str(out))} && {shlex.join(edge_tpu.compile_command(files))}"
    compiled = edge_tpu.compile_stages(folder, files)
    return [*notes, f"For an Edge TPU, install Coral's compiler and run: {command}" if compiled is None else compiled]


def _model_inputs(paths: Iterable[Path], manifest: ExportManifest) -> Iterator[np.ndarray]:
    """As the model saw them in training: of a tiled run, one tile of each image."""
    reader = ImageReader(manifest.inputs.channels, manifest.data.pixel_range)
    for number, pixels in enumerate(map(reader.read, paths)):
        windows = [*tile_grid(pixels.shape[:2], manifest.data.tile or max(pixels.shape)).values()]
        left, top, right, bottom = windows[(number + len(windows) // 2) % len(windows)]
        yield pixels[top:bottom, left:right]


def _image_paths(data: str, saved: Trained, split: SavedSplit) -> list[Path]:
    """The run's training images where `data` is a labelled set, and otherwise the images in it."""
    options = ReadOptions.of(saved.config.data, saved.config.model.task == "keypoint")
    dataset = survey_dataset(data, replace(options, skip_bad_images=True), "quick")
    if dataset.splits:
        records, history = next(iter(dataset.splits.values())).records, split.history
        return [record.path for record in [r for r in records if history.side(r) != "held out"] or records]
    paths, faults = find_images([dataset.path])
    if not paths:
        raise InputError("\n".join(faults.values()))
    return [path for path in paths if not is_video(path)]
