"""Train a detector, score it, and leave a run folder. The same call resumes a run that was stopped."""

import itertools
import logging
import os
import signal
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from tpu_detection.core.input_checks import check_class_names
from tpu_detection.data.augmentation.fingerprints import check_passed, fingerprints
from tpu_detection.data.augmentation.transform import Transform
from tpu_detection.data.augmentation.user_transforms import checked_transforms
from tpu_detection.data.classes.choice import new_names
from tpu_detection.data.for_training import Needs, from_datasets, from_files
from tpu_detection.data.identity.history import History
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.reading.hub_datasets import as_files
from tpu_detection.data.reading.merging import as_places
from tpu_detection.data.training_data import TrainingData
from tpu_detection.errors import InputError
from tpu_detection.models.build import build_model
from tpu_detection.models.detector import Detector
from tpu_detection.models.limits import make_room
from tpu_detection.models.transfer import transfer
from tpu_detection.runs.checkpoint import Progress
from tpu_detection.runs.checkpoint_store import best_step, checkpoint_at, saved_steps
from tpu_detection.runs.load import follow_resampling, with_saved_weights
from tpu_detection.runs.run_folder import RunFolder
from tpu_detection.runs.saved_model import SavedModel, open_saved
from tpu_detection.runtime.device import Device
from tpu_detection.runtime.memory import explaining_lack_of_memory
from tpu_detection.storage.location import Location
from tpu_detection.training.callbacks import Callback, checked_callbacks
from tpu_detection.training.delegation import on_every_chip
from tpu_detection.training.loop import Trainer
from tpu_detection.training.planning import resume
from tpu_detection.training.planning.auto_tiles import with_needed_tiles
from tpu_detection.training.planning.collect import collect, collect_for_rerun
from tpu_detection.training.planning.corrections import fit_limits
from tpu_detection.training.planning.derive import needs_of
from tpu_detection.training.planning.estimates import Estimates
from tpu_detection.training.planning.own_model import check_fit, is_custom, working_copy
from tpu_detection.training.planning.plan import Plan, make_plan
from tpu_detection.training.planning.printed_plan import describe
from tpu_detection.training.planning.request import ConfigSource, Request, as_flags
from tpu_detection.training.planning.run_data import DataReader
from tpu_detection.training.planning.target import target_device
from tpu_detection.training.signals import Stop, StopRequest, stoppable
from tpu_detection.training.step import TrainStep

logger = logging.getLogger(__name__)


def train(
    data: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    config: ConfigSource | None = None,
    model: nn.Module | str | None = None,
    weights: str | os.PathLike[str] | None = None,
    val_data: Any = None,
    classes: Sequence[str] | None = None,
    device: str | None = None,
    precision: str | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    image_size: int | Sequence[int] | str | None = None,
    tile: int | None = None,
    patience: int | None = None,
    max_steps: int | None = None,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    options: ReadOptions | None = None,
    transforms: Sequence[Transform] = (),
    callbacks: Sequence[Callback] = (),
    overwrite: bool = False,
    max_hours: float | None = None,
    resume_from: str | os.PathLike[str] | None = None,
    profile: bool = False,
    dry_run: bool = False,
    tpu: str | None = None,
    on_plan: Callable[[str], object] | None = None,
) -> dict[str, Any]:
    """Train on `data`, write a run to the folder `out`, and return what its metrics.json holds.

    data: a path or URL, a list of them, a Hugging Face data set, or a torch Dataset of (image, target). Either of
        the last two may come with `val_data`, another one.
    config: a file, a shipped config's name or a dict of sections. Unless it names a complete model, the keys that it
        omits are derived from the data.
    model: a model's name, as in a config. Or a detector of ours or of torchvision, or a `Detector` of your own, which
        has the trained weights when the call returns.
    weights: a run, checkpoint, torchvision export or state dict's file to start from, or a name such as COCO_V1. Or a
        model of transformers, as hf://OWNER/NAME or a folder of `save_pretrained`.
    classes: the classes to keep, where "old=new" renames one. For a torch Dataset, the names of labels 1, 2 and so on.
    image_size: the short side, or both sides.
    tile: train and score on overlapping tiles of this side, for large images with small objects. By default it is
        chosen where resizing would make the objects vanish; 0 takes each image whole.
    patience: stop after this many evaluations without a higher AP.
    overrides: any keys of the config, as in {"optimizer.ema": 0.99}. Like the other arguments, they override `config`.
    transforms: your own augmentation. They run in order on each training image, before those of the config.
    max_hours: save and return after that long. The result then has no AP, and `finished` is False.
    resume_from: another run folder or checkpoint to resume from, unless `out` has a checkpoint of its own.
    profile: save a trace of a few steady steps in the run's `profile` folder.
    dry_run: write nothing, and return the `plan` as text and the whole `config`.
    tpu: a slice such as "v6e-8". A dry run plans for it on any machine, and also returns `estimates` of its work, time
        and memory. Any other run is refused unless this machine is that slice.
    on_plan: a function such as `print`. A dry run calls it with each part of the plan's text as soon as that is known.

    On SIGTERM it saves and raises SystemExit, and on Ctrl-C it saves and raises KeyboardInterrupt.
    """
    watch, callbacks, transforms = StopRequest(max_hours), checked_callbacks(callbacks), checked_transforms(transforms)
    check_class_names(classes)
    if weights is not None and resume_from is not None:
        raise InputError("--weights starts a new run, and --resume-from resumes an earlier one. Give one of them.")
    passed = None if model is None or isinstance(model, str) else model
    own = None if passed is None else working_copy(passed)
    named: dict[str, Any] = {"model.name": None if passed is not None else model, "model.weights": weights}
    named |= {"train.precision": precision, "train.max_steps": max_steps, "train.seed": seed, "train.epochs": epochs}
    named |= {"train.batch_size": batch_size, "train.patience": patience, "data.tile": tile, "optimizer.lr": lr}
    named |= {f"data.{key}": value for key, value in (options or ReadOptions()).as_settings().items()}
    named["augment.transforms"] = fingerprints(transforms) or None
    name = Location.of(places[0]).title if (places := as_places(data)) else type(data).__name__
    if places and val_data is not None:
        raise InputError(f"val_data goes with a Dataset. {places[0]} has its own split: leave it out.")
    places = places or as_files(data, val_data)
    named |= {"data.classes": list(classes)} if places and classes else {}
    request = Request.of(config, as_flags(named, overrides, image_size), own)
    request = request if resume_from else request.with_hub_weights()
    location, source = (None if each is None else Location.of(each) for each in (out, resume_from))
    keypoints = options.keypoints if options else None
    # Two functions, so that a Hub data set that has become files is not sent to each chip's process as well.
    read: Callable[[Path, Needs], TrainingData] = (
        (lambda _, needs: from_files(places, needs, keypoints))
        if places
        else (lambda scratch, needs: from_datasets(data, val_data, needs, classes, scratch))
    )
    run = _Run(request, read, bool(places), transforms, location or name, source, watch, overwrite, profile)
    run = replace(run, dry_run=True, on_plan=on_plan) if dry_run else run
    opened = target_device(request, device, tpu, precision, dry_run)
    stop, metrics, folder = on_every_chip(run, opened, callbacks, plans_only=dry_run)
    if passed is not None and not dry_run and stop in (Stop.NO, Stop.OUT_OF_TIME):
        with_saved_weights(folder, opened.hosts, passed)
        make_room(passed, metrics.get("most_objects", 0))

    if stop:
        cause = "The time of --max-hours is up. " if stop == Stop.OUT_OF_TIME else ""
        logger.info("%sStopped at step %d, and saved. Run the same command again to resume.", cause, metrics["steps"])
    if stop == Stop.TERMINATED:
        raise SystemExit(128 + signal.SIGTERM)
    if stop == Stop.INTERRUPTED:
        raise KeyboardInterrupt
    return metrics


@dataclass(frozen=True)
class _Run:
    """The part of `train` that every process of a job goes through."""

    request: Request
    read: Callable[[Path, Needs], TrainingData]
    reads_files: bool
    transforms: Sequence[Transform]
    out: Location | str
    """The output folder, or else the name for a default one."""
    source: Location | None
    watch: StopRequest
    overwrite: bool
    profile: bool
    dry_run: bool = False
    on_plan: Callable[[str], object] | None = None

    def __call__(self, device: Device, callbacks: Sequence[Callback]) -> tuple[Stop, dict[str, Any], str]:
        """Return why the run stopped early, if it did, its metrics and its folder."""
        hosts, source, dry_run = device.hosts, self.source, self.dry_run
        with stoppable(), ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tpu-detection-")))
            reader = DataReader(lambda needs: replace(self.read(scratch, needs), transforms=self.transforms))

            def has_same_data(run: resume.EarlierRun) -> bool:
                needs = needs_of(collect_for_rerun(self.request, run.config), device)
                return reader.read(needs, run).matches(*run.digests)

            # Find the run, and collect the explicit settings.
            request, out, run = resume.find_run(self.request, self.out, source, self.overwrite, hosts, has_same_data)
            weights = hosts.on_first(partial(self._read_weights, request.weights_place, out, run))
            if run and run.is_rerun:
                settings = collect_for_rerun(request, run.config)
            else:
                settings = collect(request, weights, run.config if run else None)

            # Read the data.
            history = weights.history if weights else History()
            if request.model is not None and request.model.trained_images:
                history |= History.from_dict(request.model.trained_images)
            data = reader.read(replace(needs_of(settings, device), history=history), run)
            if run is None or run.config.data.tile:
                data = with_needed_tiles(data, settings, device)
            if request.model is not None:
                check_fit(request.model, data)
            if len(set(hosts.gather((request.digest, data.digest, self.reads_files and data.content_digest)))) > 1:
                raise InputError(
                    "The hosts differ in their data, config or flags. Run the same command on all of them."
                )

            # Derive the other settings, and plan.
            folder = RunFolder(out, scratch, self.overwrite)
            stack.callback(folder.close)
            plan = hosts.on_first(
                lambda: make_plan(request, settings, run, data, device, out, folder.open(not dry_run), source, dry_run)
            )
            check_passed(plan.record.config.augment.transforms, self.transforms)
            device = device.at_precision(plan.record.config.train.precision or device.precision)
            stop, metrics = Stop.NO, hosts.on_first(lambda: _finished_metrics(plan, folder))
            if dry_run:
                if weights and weights.state and not plan.snapshot:  # This logs the layers that the weights do not fit.
                    _initial_model(plan, request.model, weights, data, device)
                text = describe(plan, data, device, out, dry_run, has_finished=metrics is not None)
                return Stop.NO, self._dry_result(text, plan, data, device), out.text

            # Train.
            if metrics is not None:
                if hosts.is_first:
                    logger.info("The run in %s has already finished. --overwrite trains it again.", out)
            else:
                with explaining_lack_of_memory(
                    f"A batch of {plan.record.config.train.batch_size} does not fit in the device's memory. Lower "
                    "train.batch_size or the image size, raise train.micro_batches, or use bf16."
                ):
                    model = _initial_model(plan, request.model, weights, data, device)
                    trainer = _prepare(plan, model, data, device, folder)
                    # Free a second copy of the weights and the optimiser's state.
                    plan, weights = replace(plan, snapshot=None), None
                    stop, metrics = trainer.train(self.watch, callbacks, profile=self.profile)
            return stop, metrics, out.text

    def _dry_result(self, text: str, plan: Plan, data: TrainingData, device: Device) -> dict[str, Any]:
        """Return the plan, with the estimates for a described slice. Those take a while, so the plan is shown first."""
        estimates = Estimates(plan, data, device, self.request.model) if device.described else None
        parts = []
        for part in itertools.chain([text], estimates.rows() if estimates else ()):
            parts.append(part)
            if self.on_plan:
                self.on_plan(part)
        config = plan.record.config.model_dump(mode="json", exclude_none=True)
        result = {"finished": False, "plan": "\n".join(parts), "config": config}
        return result | {"estimates": estimates.figures} if estimates else result

    def _read_weights(self, place: str | None, out: Location, run: resume.EarlierRun | None) -> SavedModel | None:
        """Read the initial weights, unless a checkpoint takes their place. They may be gone by then."""
        if not place or self.source or (run and run.is_rerun and saved_steps(out)):
            return None
        weights = open_saved(place, to_train=True, download=not self.dry_run)
        if self.overwrite:
            resume.check_not_replaced(out, Location.of(weights.source))
        return weights


def _finished_metrics(plan: Plan, folder: RunFolder) -> dict[str, Any] | None:
    metrics = None if plan.is_new or plan.snapshot is None else folder.finished_metrics()
    return metrics if metrics and plan.snapshot and metrics.get("steps") == plan.snapshot.progress.step else None


def _initial_model(
    plan: Plan, model: Detector | None, weights: SavedModel | None, data: TrainingData, device: Device
) -> Detector:
    """Return the passed model, or build one, with the weights that the next step starts from."""
    config, snapshot, hosts = plan.record.config, plan.snapshot, device.hosts
    device.seed(config.train.seed)
    classes, num_keypoints = data.train.classes, len(data.keypoints.names) if data.keypoints else None
    if model is None:
        model = build_model(
            config, len(classes) + 1, num_keypoints=num_keypoints, load_weights=not snapshot, class_names=classes
        )
    elif hosts.count > 1:  # Each host drew its own random weights.
        model.load_state_dict(hosts.on_first(model.state_dict))
    if snapshot:
        model.load_state_dict(snapshot.weights)
    elif place := config.model.weights_place:
        weights = weights or hosts.on_first(lambda: open_saved(place, to_train=True))
        renamed = new_names(config.data.classes or (), weights.classes)
        theirs = [name if name in classes else renamed.get(name, name) for name in weights.classes] or None
        name = (weights.model or {}).get("name")
        other_model = None if name == config.model.name or is_custom(name) else name
        transfer(model, weights.state, weights.source, theirs, classes, other_model)
    follow_resampling(model, config)
    model.head_slots = config.train.head_slots or None
    fit_limits(model, data, has_begun=snapshot is not None)
    return model


def _prepare(plan: Plan, model: Detector, data: TrainingData, device: Device, folder: RunFolder) -> Trainer:
    """Build the trainer. The folder is first written to here, once the model has been built."""
    config, snapshot = plan.record.config, plan.snapshot
    saved = snapshot.training if snapshot else None
    step = TrainStep(model, device, config.optimizer, config.train.micro_batches, saved)
    progress = snapshot.progress if snapshot else Progress()
    if plan.borrowed_from:
        progress.stop_requested = False

    def start() -> None:
        folder.start(plan.record, data.saved_split, progress.history, is_new=plan.is_new)
        if source := plan.borrowed_from:
            # The earlier folder may not be there next time.
            resume.copy_checkpoint(source, checkpoint_at(folder.location, progress.step))
            if (best := best_step(progress.history, data.task)) is not None:
                resume.copy_checkpoint(checkpoint_at(source.parent.parent, best), checkpoint_at(folder.location, best))
        logger.info("%s", describe(plan, data, device, folder.location))

    device.hosts.on_first(start)
    return Trainer(plan, data, step, device, progress, folder)
