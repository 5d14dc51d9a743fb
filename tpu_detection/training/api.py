"""Train a detector, score it, and leave a run folder. The same call resumes a run that was stopped."""

import logging
import os
import signal
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from tpu_detection.core.storage import Location
from tpu_detection.data import training_data
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.training_data import TrainingData
from tpu_detection.errors import InputError
from tpu_detection.models.build import build_model
from tpu_detection.models.detector import Detector
from tpu_detection.runs import run_folder
from tpu_detection.runs.checkpoint import Progress
from tpu_detection.runs.checkpoint_store import checkpoint_at
from tpu_detection.runs.load import with_saved_weights
from tpu_detection.runs.run_folder import RunFolder
from tpu_detection.runtime.batch_layout import images_per_chip
from tpu_detection.runtime.device import Device, open_device
from tpu_detection.runtime.memory import explaining_lack_of_memory
from tpu_detection.runtime.profiler import Profiler
from tpu_detection.runtime.program_cache import StoredPrograms
from tpu_detection.training import resuming
from tpu_detection.training.artifacts import Outputs, best_step
from tpu_detection.training.loop import Trainer
from tpu_detection.training.own_model import ConfigSource, check_fit, read_config, working_copy
from tpu_detection.training.plan import Plan, Request, describe, make_plan
from tpu_detection.training.signals import Stop, StopRequest
from tpu_detection.training.step import TrainStep

logger = logging.getLogger(__name__)


def train(
    data: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    config: ConfigSource | None = None,
    model: nn.Module | None = None,
    val_data: Any = None,
    classes: Sequence[str] | None = None,
    device: str | None = None,
    precision: str | None = None,
    max_steps: int | None = None,
    seed: int | None = None,
    options: ReadOptions | None = None,
    overwrite: bool = False,
    max_hours: float | None = None,
    resume_from: str | os.PathLike[str] | None = None,
    profile: bool = False,
) -> dict[str, Any]:
    """Train on `data`, write a run to the folder `out`, and return what its metrics.json holds.

    data: a path or URL, or a torch Dataset of (image, target). A Dataset may come with `val_data`, another one,
        and with `classes`, the names of labels 1, 2 and so on.
    config: a file, a shipped config's name or a dict of sections. Without one, the settings are chosen from the data.
    model: a detector of ours or of torchvision, or a `Detector` of your own, in place of the config's. It has the
        trained weights when the call returns.
    precision, max_steps, seed, options: these override the config.
    max_hours: save and return after that long. The result then has no AP, and `finished` is False.
    resume_from: another run folder or checkpoint to go on from, unless `out` has a checkpoint of its own.
    profile: save a trace of a few steady steps in the run's `profile` folder.

    On SIGTERM it saves and raises SystemExit, and on Ctrl-C it saves and raises KeyboardInterrupt.
    """
    watch = StopRequest(max_hours)
    from_files = isinstance(data, str | os.PathLike)
    if from_files and (val_data is not None or classes is not None):
        raise InputError(f"val_data and classes go with a torch Dataset. {data} has its own: leave them out.")
    training_data.check_class_names(classes)
    own = None if model is None else working_copy(model)
    config = None if config is None else read_config(config, own)
    flags = {"precision": precision, "max_steps": max_steps, "seed": seed}
    given = {key: value for key, value in flags.items() if value is not None}
    request = Request(config, {"train": given, "data": training_data.stored_options(options)}, own)
    location, source = (None if each is None else Location.of(each) for each in (out, resume_from))
    opened = open_device(device, precision or (config.train.precision if config else None))
    hosts = opened.hosts
    if config:
        images_per_chip(config, opened.chips)
    elif source:
        config = read_config(hosts.on_first(lambda: resuming.inherited_config(source, location)), own)
        request = replace(request, config=config)

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tpu-detection-")))
        known = config or (None if own is None else read_config({}, own))
        if from_files:
            splits = training_data.from_files(data, known, options)
        else:
            splits = training_data.from_datasets(data, val_data, known, classes, scratch)
        if own is not None:
            check_fit(own, splits)
        if len(set(hosts.gather((request.digest, splits.digest, from_files and splits.content_digest)))) > 1:
            raise InputError("The hosts differ in their data, config or flags. Run the same command on all of them.")

        name = Path(Location.of(data).name).stem if from_files else type(data).__name__
        location = location or hosts.on_first(lambda: run_folder.default_folder(name, request.digest, splits))
        folder = RunFolder(location, scratch, overwrite)
        stack.callback(folder.close)
        plan = hosts.on_first(lambda: make_plan(request, splits, opened, folder.location, folder.open(), source))
        stop, metrics = Stop.NO, hosts.on_first(lambda: _finished_metrics(plan, folder))
        if metrics is None:
            with explaining_lack_of_memory(
                f"A batch of {plan.record.config.train.batch_size} does not fit in the device's memory. Lower "
                "train.batch_size or the image size, raise train.micro_batches, or use bf16."
            ):
                trainer = _prepare(plan, splits, opened, folder, own, profile)
                plan = replace(plan, snapshot=None)  # Frees a second copy of the weights and the optimiser's state.
                stop, metrics = trainer.train(watch)
        if model is not None and stop in (Stop.NO, Stop.OUT_OF_TIME):
            with_saved_weights(folder.location.text, hosts, model)

    if stop:
        cause = "The time of --max-hours is up. " if stop == Stop.OUT_OF_TIME else ""
        logger.info("%sStopped at step %d, and saved. Run the same command again to go on.", cause, metrics["steps"])
    if stop == Stop.TERMINATED:
        raise SystemExit(128 + signal.SIGTERM)
    if stop == Stop.INTERRUPTED:
        raise KeyboardInterrupt
    return metrics


def _finished_metrics(plan: Plan, folder: RunFolder) -> dict[str, Any] | None:
    if plan.is_new or plan.snapshot is None or plan.snapshot.progress.step < plan.total_steps:
        return None
    if metrics := folder.finished_metrics():
        logger.info("The run in %s has already finished. --overwrite trains it again.", folder.location)
    return metrics


def _prepare(
    plan: Plan, data: TrainingData, device: Device, folder: RunFolder, own: Detector | None, profile: bool
) -> Trainer:
    """The folder is first written to once the model stands."""
    config, snapshot = plan.record.config, plan.snapshot
    images_per_chip(config, device.chips)
    device = device.at_precision(config.train.precision or device.precision)
    device.seed(config.train.seed)
    num_keypoints = len(data.keypoints.names) if data.keypoints else None
    if (model := own) is None:
        model = build_model(config, len(data.train.classes) + 1, num_keypoints=num_keypoints, load_weights=not snapshot)
    elif device.hosts.count > 1:  # Each host drew its own random weights.
        model.load_state_dict(device.hosts.on_first(model.state_dict))
    if snapshot:
        model.load_state_dict(snapshot.weights)
    saved = snapshot.training if snapshot else None
    step = TrainStep(model, device, config.optimizer, config.train.micro_batches, saved)
    progress = snapshot.progress if snapshot else Progress()

    def start() -> None:
        folder.start(plan.record, data.saved_split, progress.history, is_new=plan.is_new)
        if source := plan.borrowed_from:
            # The earlier folder may not be there next time.
            resuming.copy_checkpoint(source, checkpoint_at(folder.location, progress.step))
            if (best := best_step(progress, data.task)) is not None:
                resuming.copy_checkpoint(
                    checkpoint_at(source.parent.parent, best), checkpoint_at(folder.location, best)
                )
        logger.info("%s", describe(plan, data, device, folder.location))

    device.hosts.on_first(start)
    programs = StoredPrograms(folder.location / f"{run_folder.PROGRAMS}-{device.hosts.index}")
    programs.restore()
    profiler = Profiler(device, folder.location / run_folder.PROFILE) if profile and device.hosts.is_first else None
    outputs = Outputs(folder, plan.record, data, progress)
    return Trainer(config, data, plan.order, step, device, progress, outputs, programs, profiler)
