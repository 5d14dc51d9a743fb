"""Describe a plan for the user, with the origin of each setting."""

import json
import textwrap
from collections.abc import Iterator

from tpu_detection.config import Config, OptimizerConfig
from tpu_detection.config.families.family import AnchorOptions
from tpu_detection.config.nested import set_values
from tpu_detection.core.specs import InputSpec
from tpu_detection.data.reading.problems import printable
from tpu_detection.data.training_data import TrainingData
from tpu_detection.models.build import model_canvases
from tpu_detection.runs.run_folder import CONFIG
from tpu_detection.runtime.device import Device
from tpu_detection.storage.location import Location
from tpu_detection.training.planning.own_model import is_custom
from tpu_detection.training.planning.plan import Plan
from tpu_detection.training.planning.settings import (
    ANCHOR_SIZES,
    ASPECT_RATIOS,
    CANVASES,
    MAX_SIZE,
    MIN_SIZE,
    Origin,
    Settings,
)
from tpu_detection.wording import counted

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
    MIN_SIZE: "image size",
    CANVASES: "canvas",
    "data.object_slots": "object slots",
    "train.batch_size": "batch size",
    "train.precision": "precision",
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
    "model.options.fixed_size": "image size",
    MAX_SIZE: "longest side",
    ANCHOR_SIZES: "anchors",
    ASPECT_RATIOS: "anchors",
    "data.tile": "tile",
    "train.head_slots": "head sampling",
    "data.pixel_range": "pixel range",
    "train.max_steps": "step limit",
}
_NAMED_ONLY = {
    "model.options.architecture": "architecture",
    "model.vit": "architecture",
    "model.options.layers": "layers",
}
"""These have too many values to print, or none that a user could read."""
_MOST_DEFAULTS_LISTED = 3
_NO_BREAK = "\N{NO-BREAK SPACE}"


def describe(
    plan: Plan, data: TrainingData, device: Device, out: Location, dry_run: bool = False, has_finished: bool = False
) -> str:
    config, classes, order, steps = plan.record.config, data.train.classes, plan.order, plan.total_steps
    model = config.model
    canvases = ", ".join(f"{height}x{width}" for height, width in plan.canvases)
    start = model.weights or model.pretrained or ("its own weights" if is_custom(model.name) else "scratch")
    chips = f"{device.chips} {device.name} chips" if device.chips > 1 else device.name
    parts = f" in {config.train.micro_batches} micro-batches" if config.train.micro_batches > 1 else ""
    unfinished = " (longer than the run)" if config.schedule.warmup_steps > steps else ""
    tiles = f", in {len(data.examples)} tiles of {data.tile} pixels" if data.tile else ""
    slots, epochs = data.slot_counts(config), float(f"{steps / order.steps_per_epoch:.3g}")
    rows = {
        "Task": f"{data.task}: {' '.join(filter(None, [model.name, model.backbone]))}, from {start}",
        "Classes": f"{len(classes)}: {', '.join(classes[:10])}{', ...' if len(classes) > 10 else ''}",
        "Images": f"{len(data.train.records)} to train on, {len(data.val.records)} held out{tiles}",
        "Size": _describe_size(model.inputs),
        "Canvas": f"{canvases} (height x width), {' or '.join(map(str, slots))} object slots",
        "Batch": f"{config.train.batch_size}{parts}, on {chips} in {device.precision}",
        "Schedule": f"{counted(steps, 'step')} ({epochs:.12g} epoch{'' if epochs == 1 else 's'}) of "
        f"{config.optimizer.name} at learning rate {config.optimizer.lr:g}, "
        f"{counted(config.schedule.warmup_steps, 'warm-up step')}{unfinished}, {config.schedule.decay} decay",
        "Updates": _describe_updates(config.optimizer),
        "Augment": config.augment.in_words(),
    }
    if isinstance(model.options, AnchorOptions):
        rows["Anchors"] = _describe_anchors(model.options)
    if config.train.head_slots and data.task != "box":
        rows["Sampling"] = (
            f"The {data.task} head trains on a random sample of at most {config.train.head_slots} of an image's "
            "positive RoIs. --set train.head_slots=0 uses all."
        )
    if device.name in ("tpu", "xla"):
        programs = f"{'up to ' if len(slots) > 1 else ''}{counted(len(plan.canvases) * len(slots), 'program')}"
        rows["Compiles"] = f"{programs} to train, and up to {len(model_canvases(config))} to evaluate"
    if not dry_run:
        rows["Config"] = f"{out / CONFIG}, to edit and pass as --config"
    for kind, pairs in (config.data.pixel_range or {}).items():
        spans = ", ".join(f"{low:g} to {high:g}" for low, high in pairs)
        rows["Pixels"] = f"{rows.get('Pixels', '')} {kind} values from {spans} become 0 to 1.".strip()
    if has_finished:
        rows["Finished"] = f"The run in {out} has already finished. --overwrite trains it again."
    elif plan.snapshot:
        rows["Resuming"] = f"from step {plan.snapshot.progress.step} of {plan.borrowed_from or out}"
    lines = [
        *rows.items(),
        *(("" if n else "Origins", text) for n, text in enumerate(_describe_origins(plan.settings, config))),
    ]
    return "\n".join(as_row(name, text) for name, text in lines)


def as_row(name: str, text: str) -> str:
    return f"{name:<9} {printable(text)}"


def _describe_size(inputs: InputSpec) -> str:
    if inputs.fixed_size:
        return f"images are stretched to {inputs.fixed_size[0]}x{inputs.fixed_size[1]} pixels"
    sides = " or ".join(map(str, inputs.min_sizes))
    return f"images are resized to a short side of {sides} pixels, and a longest side of at most {inputs.max_size}"


def _describe_anchors(options: AnchorOptions) -> str:
    sizes = ", ".join(f"{size:g}" for level in options.anchor_sizes or () for size in level)
    ratios = ", ".join(f"{ratio:g}" for ratio in options.aspect_ratios or ())
    shapes = f"{ratios} times as high as wide" if ratios else "the usual shapes"
    return f"{sizes} pixels; {shapes}" if sizes else f"the usual sizes; {shapes}"


def _describe_updates(optimizer: OptimizerConfig) -> str:
    parts = [f"weight decay {optimizer.weight_decay:g}"]
    if optimizer.backbone_lr_scale != 1:
        parts.append(f"backbone at {optimizer.backbone_lr_scale:g} times the learning rate")
    parts.append(f"gradient norm clipped to {optimizer.clip_norm:g}" if optimizer.clip_norm else "no clipping")
    parts.append(f"EMA {optimizer.ema:g}" if optimizer.ema else "no EMA")
    return ", ".join(parts)


def _describe_origins(settings: Settings, config: Config) -> Iterator[str]:
    """List each layer's settings. Give the values that the plan does not show, but only count those at the default."""
    named = _ALWAYS_SHOWN | {key: name for key, name in (_SHOWN_IF_SET | _NAMED_ONLY).items() if key in settings}
    values = set_values(config.model_dump(mode="json"))
    defaults = set_values(Config.model_construct(model=config.model).model_dump(mode="json", exclude={"model"}))
    others = [key for key in settings.values if not f"{key}.".startswith(tuple(f"{each}." for each in named))]
    for origin, title in _ORIGINS.items():
        items = list(dict.fromkeys(name for key, name in named.items() if settings.origin(key) is origin))
        own = {key: values.get(key) for key in others if settings.origin(key) is origin}
        usual = [key for key, value in own.items() if value == defaults.get(key)]
        usual = usual if len(usual) > _MOST_DEFAULTS_LISTED else []
        items += [f"{key.rpartition('.')[2]}={_as_in_a_flag(value)}" for key, value in own.items() if key not in usual]
        items += [f"{len(usual)} more keys at their defaults"] if usual else []
        if items:
            text = f"{title}: {', '.join(item.replace(' ', _NO_BREAK) for item in items)}"
            lines = textwrap.wrap(text, 100, subsequent_indent="  ", break_on_hyphens=False)
            yield from (line.replace(_NO_BREAK, " ") for line in lines)


def _as_in_a_flag(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
