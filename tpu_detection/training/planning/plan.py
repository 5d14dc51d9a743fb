"""Settle what a `train` command will do: its settings, and the state that it starts from. Nothing is written."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tpu_detection.config import Config, OptimizerConfig
from tpu_detection.config.families import custom
from tpu_detection.config.nested import nested
from tpu_detection.core.canvas import Size, smallest_canvas
from tpu_detection.core.records import Record
from tpu_detection.core.specs import InputSpec
from tpu_detection.core.tiling import tile_size
from tpu_detection.data.loading.batch_order import BatchOrder
from tpu_detection.data.loading.mask_rasters import RASTER
from tpu_detection.data.reading.problems import printable
from tpu_detection.data.training_data import TrainingData
from tpu_detection.data.vanishing import warn_of_vanishing
from tpu_detection.errors import InputError
from tpu_detection.models.build import model_canvases
from tpu_detection.runs.checkpoint import Snapshot
from tpu_detection.runs.run_folder import CONFIG, RunRecord
from tpu_detection.runtime.batch_layout import images_per_chip
from tpu_detection.runtime.device import Device
from tpu_detection.runtime.memory import host_memory
from tpu_detection.storage.location import Location
from tpu_detection.training import schedule
from tpu_detection.training.planning import derive, resume
from tpu_detection.training.planning.request import SKIP_BAD_IMAGES, Request, Stated

_BATCHES_IN_MEMORY = 4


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
    stated: Stated,
    data: TrainingData,
    device: Device,
    out: Location,
    earlier: RunRecord | None,
    resume_from: Location | None,
) -> Plan:
    """earlier: the run that `out` holds. Its own checkpoints come before `resume_from`."""
    snapshot = resume.own_snapshot(out) if earlier else None
    source = None
    if snapshot is None and resume_from is not None:
        source, snapshot = resume.foreign_snapshot(resume_from)

    # Settings that were chosen for a run stay with it, since other chips would get others.
    if earlier and request.began(earlier.request, earlier.config):
        skipping = {key: value for key, value in request.flags.items() if key == SKIP_BAD_IMAGES}
        config = derive.fit_to_data(earlier.config.updated(**nested(skipping)), data)
    else:
        begun = earlier or (snapshot.manifest if snapshot else None)
        config = derive.choose_config(data, device, stated, begun.config if begun else None)
    config = config.without_secrets()
    canvases = training_canvases(config, data)
    _check_memory(config, data, device, max(canvases, key=math.prod))
    record = RunRecord(
        request=request.digest,
        data_digest=data.digest,
        content_digest=data.content_digest,
        config=config,
        started=time.time(),
    )
    order = BatchOrder(canvases, config.train.batch_size, config.train.seed)
    plan = Plan(record, order, earlier is None, snapshot, source)

    if earlier:
        resume.check_same_run(out, earlier, config, data)
    if snapshot and source:
        resume.check_continuation(source, snapshot, config, data)
        if snapshot.progress.step > plan.total_steps:
            raise InputError(
                f"{source} is at step {snapshot.progress.step}, but this run ends at step {plan.total_steps}. "
                "Raise train.epochs or --max-steps."
            )
    return plan


def describe(plan: Plan, data: TrainingData, device: Device, out: Location, dry_run: bool = False) -> str:
    config, classes, order, steps = plan.record.config, data.train.classes, plan.order, plan.total_steps
    model = config.model
    canvases = " and ".join(f"{height}x{width}" for height, width in order.groups)
    start = (
        model.weights
        or model.pretrained
        or ("the weights that it was passed with" if model.name == custom.NAME else "scratch")
    )
    chips = f"{device.chips} {device.name} chips" if device.chips > 1 else device.name
    parts = f" in {config.train.micro_batches} parts" if config.train.micro_batches > 1 else ""
    unfinished = " (longer than the run)" if config.schedule.warmup_steps > steps else ""
    tiles = f", in {len(data.examples)} tiles of {data.tile} pixels" if data.tile else ""
    slots = data.slot_counts(config.data.object_slots or 0)
    rows = {
        "Task": f"{data.task}: {' '.join(filter(None, [model.name, model.backbone]))}, from {start}",
        "Classes": f"{len(classes)}: {', '.join(classes[:10])}{', ...' if len(classes) > 10 else ''}",
        "Images": f"{len(data.train.records)} to train on, {len(data.val.records)} held out{tiles}",
        "Canvas": f"{canvases} (height x width), {' or '.join(map(str, slots))} object slots",
        "Batch": f"{config.train.batch_size}{parts}, on {chips} in {device.precision}",
        "Schedule": f"{steps} steps ({steps / order.steps_per_epoch:.3g} epochs) of {config.optimizer.name} at rate "
        f"{config.optimizer.lr:g}, {config.schedule.warmup_steps} of warm-up{unfinished}, "
        f"{config.schedule.decay} decay",
        "Updates": _describe_updates(config.optimizer),
    }
    if not dry_run:
        rows["Config"] = f"{out / CONFIG}, to edit and pass as --config"
    for kind, pairs in (config.data.pixel_range or {}).items():
        spans = ", ".join(f"{low:g} to {high:g}" for low, high in pairs)
        rows["Pixels"] = f"{rows.get('Pixels', '')} {kind} values from {spans} become 0 to 1.".strip()
    if plan.snapshot:
        rows["Resuming"] = f"from step {plan.snapshot.progress.step} of {plan.borrowed_from or out}"
    return "\n".join(f"{name:<9} {printable(text)}" for name, text in rows.items())


def _describe_updates(optimizer: OptimizerConfig) -> str:
    parts = [f"weight decay {optimizer.weight_decay:g}"]
    if optimizer.backbone_lr_scale != 1:
        parts.append(f"backbone at {optimizer.backbone_lr_scale:g} times the rate")
    parts.append(f"gradient norm clipped to {optimizer.clip_norm:g}" if optimizer.clip_norm else "no clipping")
    parts.append(f"EMA {optimizer.ema:g}" if optimizer.ema else "no EMA")
    return ", ".join(parts)


def training_canvases(config: Config, data: TrainingData) -> list[Size]:
    """Each example's canvas. It checks that every image has one, and warns if objects vanish on the way to it."""
    own_canvas = partial(_own_canvas, config.model.inputs, model_canvases(config), data.tile)
    for record in data.val.records:
        own_canvas(record)
    side = config.augment.large_scale_jitter
    warn_of_vanishing(data.train.records, config.model.inputs, data.tile)
    return [(side, side) if side else own_canvas(each) for each in data.examples]


def _own_canvas(inputs: InputSpec, canvases: Sequence[Size], tile: int | None, record: Record) -> Size:
    size = tile_size((record.height, record.width), tile)
    try:
        return smallest_canvas([inputs.resized(size, max(inputs.min_sizes))], canvases)
    except InputError as error:
        raise InputError(f"{record.path} does not fit data.canvases. {error}") from None


def _check_memory(config: Config, data: TrainingData, device: Device, canvas: Size) -> None:
    """Only the padded input is counted, so a run that is refused could never have begun."""
    images = images_per_chip(config, device.chips) * config.train.micro_batches * device.chips // device.hosts.count
    masks = (config.data.object_slots or 0) * RASTER**2 if data.task == "mask" else 0
    needed = _BATCHES_IN_MEMORY * images * (data.images.channels * math.prod(canvas) + masks)
    if needed > (present := host_memory()):
        raise InputError(
            f"Batches of {images} images at {canvas[0]}x{canvas[1]} with {config.data.object_slots} object slots need "
            f"{needed / 2**30:.0f} GiB before the model has run, and this process may have {present / 2**30:.0f}. "
            "Lower train.batch_size, the image size or data.object_slots."
        )
