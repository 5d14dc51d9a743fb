"""Settle what a `train` command will do: its settings, and the state that it starts from. Nothing is written."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tpu_detection.config import Config
from tpu_detection.core.canvas import Size, smallest_canvas
from tpu_detection.core.records import Record
from tpu_detection.core.specs import InputSpec
from tpu_detection.core.storage import Location
from tpu_detection.data.loading.batch_order import BatchOrder
from tpu_detection.data.training_data import TrainingData
from tpu_detection.errors import InputError
from tpu_detection.models import custom
from tpu_detection.models.backbones import with_backbone_shape
from tpu_detection.models.build import model_canvases
from tpu_detection.models.detector import Detector
from tpu_detection.runs.checkpoint import Snapshot
from tpu_detection.runs.run_folder import CONFIG, RunRecord
from tpu_detection.runtime.device import Device
from tpu_detection.training import autoconfig, resuming, schedule
from tpu_detection.training.own_model import read_config, with_model_canvases


@dataclass(frozen=True)
class Request:
    """What the user gave, apart from paths and hardware, which may differ when a run is resumed."""

    config: Config | None
    overrides: dict[str, dict[str, Any]]
    model: Detector | None = None
    """One that was passed in Python."""

    @property
    def digest(self) -> str:
        """It names the default run folder, so a later release must compute the same."""
        settings = self.config.model_dump(exclude_defaults=True) if self.config else None
        if settings and not settings["model"].get("options"):
            settings["model"].pop("options", None)
        own = [] if self.model is None else [read_config({}, self.model).model.model_dump(exclude_defaults=True)]
        return resuming.digest(settings, self.overrides, *own)


@dataclass(frozen=True)
class Plan:
    record: RunRecord
    order: BatchOrder
    is_new: bool
    """Whether the folder holds no earlier part of this run."""
    snapshot: Snapshot | None
    borrowed_from: Location | None
    """The snapshot's folder, if that belongs to another run."""

    @property
    def total_steps(self) -> int:
        return schedule.total_steps(self.record.config, self.order.steps_per_epoch)


def make_plan(
    request: Request,
    data: TrainingData,
    device: Device,
    out: Location,
    earlier: RunRecord | None,
    resume_from: Location | None,
) -> Plan:
    """earlier: the run that `out` holds. Its own checkpoints come before `resume_from`."""
    snapshot = resuming.own_snapshot(out) if earlier else None
    source = None
    if snapshot is None and resume_from is not None:
        source, snapshot = resuming.foreign_snapshot(resume_from)

    # Settings that were chosen for a run stay with it, since other chips would get others.
    if earlier and earlier.request == request.digest:
        config = earlier.config
    else:
        own = None if request.model is None else read_config({}, request.model).model
        config = request.config or autoconfig.choose_config(data, device.name, device.chips, own)
    if request.model is not None:
        config = with_model_canvases(config, request.model)
    config = config.model_copy(update={"model": with_backbone_shape(config.model)})
    config, canvases = _fitted(config.updated(**request.overrides), data)
    record = RunRecord(
        request=request.digest, data_digest=data.digest, content_digest=data.content_digest, config=config
    )
    order = BatchOrder(canvases, config.train.batch_size, config.train.seed)
    plan = Plan(record, order, earlier is None, snapshot, source)

    if earlier:
        resuming.check_same_run(out, earlier, config, data)
    if snapshot and source:
        resuming.check_continuation(source, snapshot, config, data)
        if snapshot.progress.step > plan.total_steps:
            raise InputError(
                f"{source} is at step {snapshot.progress.step}, but this run ends at step {plan.total_steps}. "
                "Raise train.epochs or --max-steps."
            )
    return plan


def describe(plan: Plan, data: TrainingData, device: Device, out: Location) -> str:
    config, classes, order, steps = plan.record.config, data.train.classes, plan.order, plan.total_steps
    model = config.model
    canvases = " and ".join(f"{height}x{width}" for height, width in order.groups)
    start = model.pretrained or ("the weights that it was passed with" if model.name == custom.NAME else "scratch")
    chips = f"{device.chips} {device.name} chips" if device.chips > 1 else device.name
    parts = f" in {config.train.micro_batches} parts" if config.train.micro_batches > 1 else ""
    unfinished = " (longer than the run)" if config.schedule.warmup_steps > steps else ""
    rows = {
        "Task": f"{data.task}: {' '.join(filter(None, [model.name, model.backbone]))}, from {start}",
        "Classes": f"{len(classes)}: {', '.join(classes[:10])}{', ...' if len(classes) > 10 else ''}",
        "Images": f"{len(data.train.records)} to train on, {len(data.val.records)} held out",
        "Canvas": f"{canvases} (height x width), {config.data.object_slots} object slots",
        "Batch": f"{config.train.batch_size}{parts}, on {chips} in {device.precision}",
        "Schedule": f"{steps} steps ({steps / order.steps_per_epoch:.3g} epochs) at rate {config.optimizer.lr:g}, "
        f"{config.schedule.warmup_steps} of warm-up{unfinished}, {config.schedule.decay} decay",
        "Config": f"{out / CONFIG}, to edit and pass as --config",
    }
    if plan.snapshot:
        rows["Resuming"] = f"from step {plan.snapshot.progress.step} of {plan.borrowed_from or out}"
    return "\n".join(f"{name:<9} {text}" for name, text in rows.items())


def _fitted(config: Config, data: TrainingData) -> tuple[Config, list[Size]]:
    """The config with what it left open filled in, and each training image's canvas."""
    config = autoconfig.fit_to_data(config, data)
    own_canvas = partial(_own_canvas, config.model.inputs, model_canvases(config))
    for record in data.val.records:
        own_canvas(record)
    side = config.augment.large_scale_jitter
    return config, [(side, side) if side else own_canvas(each) for each in data.train.records]


def _own_canvas(inputs: InputSpec, canvases: Sequence[Size], record: Record) -> Size:
    try:
        return smallest_canvas([inputs.resized((record.height, record.width), max(inputs.min_sizes))], canvases)
    except InputError as error:
        raise InputError(f"{record.path} does not fit data.canvases. {error}") from None
