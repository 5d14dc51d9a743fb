"""Describe a plan for the user, with the origin of each setting."""

import textwrap
from collections.abc import Iterator

from tpu_detection.config import OptimizerConfig
from tpu_detection.data.reading.problems import printable
from tpu_detection.data.training_data import TrainingData
from tpu_detection.runs.run_folder import CONFIG
from tpu_detection.runtime.device import Device
from tpu_detection.storage.location import Location
from tpu_detection.training.planning.own_model import is_custom
from tpu_detection.training.planning.plan import Plan
from tpu_detection.training.planning.settings import CANVASES, MAX_SIZE, MIN_SIZE, Origin, Settings

_ORIGINS = {
    Origin.FLAG: "flags",
    Origin.CONFIG: "the config",
    Origin.EARLIER_RUN: "the earlier run",
    Origin.PASSED_MODEL: "the passed model",
    Origin.WEIGHTS: "the weights",
    Origin.RECIPE: "the model's recipe",
    Origin.DERIVED: "derived from the data and device",
    Origin.CORRECTED: "corrected to suit this run",
    Origin.DEFAULT: "defaults",
}
_ALWAYS_SHOWN = {
    "model.name": "model",
    CANVASES: "canvas",
    "data.object_slots": "object slots",
    "train.batch_size": "batch size",
    "train.epochs": "epochs",
    "optimizer.name": "optimiser",
    "optimizer.lr": "learning rate",
    "schedule.warmup_steps": "warm-up",
    "schedule.decay": "learning rate decay",
    "optimizer.weight_decay": "weight decay",
    "optimizer.clip_norm": "clipping",
    "optimizer.ema": "EMA",
}
_SHOWN_IF_SET = {
    "model.backbone": "backbone",
    "model.weights": "initial weights",
    "model.weights_backbone": "initial weights",
    "model.num_classes": "number of classes",
    MIN_SIZE: "image size",
    MAX_SIZE: "longest side",
    "data.tile": "tile",
    "train.max_steps": "step limit",
}
_PLAIN_NAMES = {"train.eval_every": "evaluation interval", "optimizer.backbone_lr_scale": "backbone's learning rate"}


def describe(plan: Plan, data: TrainingData, device: Device, out: Location, dry_run: bool = False) -> str:
    config, classes, order, steps = plan.record.config, data.train.classes, plan.order, plan.total_steps
    model = config.model
    canvases = " and ".join(f"{height}x{width}" for height, width in order.groups)
    start = model.weights or model.pretrained or ("its own weights" if is_custom(model.name) else "scratch")
    chips = f"{device.chips} {device.name} chips" if device.chips > 1 else device.name
    parts = f" in {config.train.micro_batches} micro-batches" if config.train.micro_batches > 1 else ""
    unfinished = " (longer than the run)" if config.schedule.warmup_steps > steps else ""
    tiles = f", in {len(data.examples)} tiles of {data.tile} pixels" if data.tile else ""
    slots = data.slot_counts(config)
    rows = {
        "Task": f"{data.task}: {' '.join(filter(None, [model.name, model.backbone]))}, from {start}",
        "Classes": f"{len(classes)}: {', '.join(classes[:10])}{', ...' if len(classes) > 10 else ''}",
        "Images": f"{len(data.train.records)} to train on, {len(data.val.records)} held out{tiles}",
        "Canvas": f"{canvases} (height x width), {' or '.join(map(str, slots))} object slots",
        "Batch": f"{config.train.batch_size}{parts}, on {chips} in {device.precision}",
        "Schedule": f"{_count(steps, 'step')} ({_count(float(f'{steps / order.steps_per_epoch:.3g}'), 'epoch')}) of "
        f"{config.optimizer.name} at learning rate {config.optimizer.lr:g}, "
        f"{_count(config.schedule.warmup_steps, 'warm-up step')}{unfinished}, {config.schedule.decay} decay",
        "Updates": _describe_updates(config.optimizer),
    }
    if not dry_run:
        rows["Config"] = f"{out / CONFIG}, to edit and pass as --config"
    for kind, pairs in (config.data.pixel_range or {}).items():
        spans = ", ".join(f"{low:g} to {high:g}" for low, high in pairs)
        rows["Pixels"] = f"{rows.get('Pixels', '')} {kind} values from {spans} become 0 to 1.".strip()
    if plan.snapshot:
        rows["Resuming"] = f"from step {plan.snapshot.progress.step} of {plan.borrowed_from or out}"
    lines = [
        *rows.items(),
        *(("" if n else "Origins", text) for n, text in enumerate(_describe_origins(plan.settings))),
    ]
    return "\n".join(f"{name:<9} {printable(text)}" for name, text in lines)


def _count(number: float, noun: str) -> str:
    return f"{number:.12g} {noun}{'' if number == 1 else 's'}"


def _describe_updates(optimizer: OptimizerConfig) -> str:
    parts = [f"weight decay {optimizer.weight_decay:g}"]
    if optimizer.backbone_lr_scale != 1:
        parts.append(f"backbone at {optimizer.backbone_lr_scale:g} times the learning rate")
    parts.append(f"gradient norm clipped to {optimizer.clip_norm:g}" if optimizer.clip_norm else "no clipping")
    parts.append(f"EMA {optimizer.ema:g}" if optimizer.ema else "no EMA")
    return ", ".join(parts)


def _describe_origins(settings: Settings) -> Iterator[str]:
    """Name the plan's settings by origin, and any other that a flag, a rule or a correction has set."""
    names = _ALWAYS_SHOWN | {key: name for key, name in _SHOWN_IF_SET.items() if key in settings}
    for key in settings.values:
        if settings.origin(key) in (Origin.FLAG, Origin.DERIVED, Origin.CORRECTED):
            name = key.split(".")[:2][-1].replace("options", "model options")
            names.setdefault(key, _PLAIN_NAMES.get(key, name))
    for origin, title in _ORIGINS.items():
        if found := dict.fromkeys(name for key, name in names.items() if settings.origin(key) is origin):
            text = f"{title}: {', '.join(name.replace(' ', '_') for name in found)}"  # No line break within a name.
            lines = textwrap.wrap(text, 100, subsequent_indent="  ", break_on_hyphens=False)
            yield from (line.replace("_", " ") for line in lines)
