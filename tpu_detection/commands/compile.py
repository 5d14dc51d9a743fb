"""`tpu-detection compile`: whether a config's step fits on a TPU, and the compiler's estimate of its cost."""

import json
import logging
import math
import sys
from collections import defaultdict
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from tpu_detection.config import Config, load_config
from tpu_detection.config.families.rcnn import RcnnOptions
from tpu_detection.errors import InputError
from tpu_detection.runs.saved_model import open_saved
from tpu_detection.runtime.batch_layout import images_per_chip, inference_batch
from tpu_detection.runtime.device import described_slice
from tpu_detection.runtime.offline.chips import Chip, parse_slice
from tpu_detection.runtime.offline.compiler import Compiled, compile_for, require_compiler
from tpu_detection.storage.location import Location
from tpu_detection.storage.ownership import check_replaceable
from tpu_detection.training import schedule
from tpu_detection.training.blank_step import trace_step
from tpu_detection.training.planning.collect import collect
from tpu_detection.training.planning.request import Request
from tpu_detection.wording import counted

logger = logging.getLogger(__name__)

_COCO_IMAGES = 118_287
HLO_SIGNATURE = rb"(#loc[^\n]*\n)*module @IrToHlo"


def run(*, config: str, tpu: str | None, mode: str, images: int | None, as_json: bool, save_hlo: Path | None) -> int:
    if save_hlo:
        check_replaceable(Location(str(save_hlo)), HLO_SIGNATURE, "Give --save-hlo a new file.")
    with redirect_stdout(sys.stderr):  # Whatever a library prints must not end up in the JSON.
        summary = estimate(load_config(config), tpu, mode, save_hlo, images)
    print(json.dumps(summary) if as_json else describe(summary))
    return 0 if summary["fits"] else 1


def estimate(
    config: Config, tpu: str | None, mode: str, save_hlo: Path | None = None, images: int | None = None
) -> dict[str, Any]:
    """Compile one step for a slice, and return the summary that `--json` prints.

    mode: "train" or "infer".
    images: the size of the data set, for the estimate of hours. The default is COCO's.
    """
    name = tpu or config.tpu
    if name is None:
        raise InputError("Name the TPU to compile for, as in --tpu v5e-8, or set `tpu` in the config.")
    chip, chips = parse_slice(name)
    batch = images_per_chip(config, chips) if mode == "train" else None
    require_compiler()
    config = with_layers_of_weights(config)
    device = described_slice(name, config.stated_precision)
    batch = batch or inference_batch(config, device) // chips
    has_roi_head = config.model.task != "box" and isinstance(config.model.options, RcnnOptions)
    if mode == "train" and has_roi_head and config.train.head_slots is None:
        logger.info(
            "train.head_slots is not set, so the %s head runs on every positive RoI. A new run may derive fewer slots "
            "from its data, and then needs less. To compile that step, pass the run's config.yaml.",
            config.model.task,
        )
    if save_hlo is not None:
        save_hlo.parent.mkdir(parents=True, exist_ok=True)
        save_hlo.write_text(trace_step(config, replace(device, chips=1), mode, batch)[0].text)
    traced, canvas = trace_step(config, device, mode, batch)
    logger.info("Compiling for a %s. That takes between 30 seconds and 20 minutes, depending on the model.", name)
    settings = {
        "tpu": name,
        "chips": chips,
        "mode": mode,
        "precision": device.precision,
        "canvas": list(canvas),
        "micro_batches": config.train.micro_batches,
    }
    summary: dict[str, Any] = settings | summarize(compile_for(chip, traced, chips), chip, chips, batch)
    if throughput := summary.get("estimated_images_per_second"):
        summary["images"] = images or _COCO_IMAGES
        summary["estimated_hours"] = images_seen(config, mode, summary["images"]) / throughput / 3600
    return summary


def with_layers_of_weights(config: Config) -> Config:
    """A model of transformers gets its layers and image size from its weights, until a run has written them down."""
    model = config.model
    if not (model.type.hub_weights and model.weights_place) or model.base_weights:
        return config
    return collect(Request.of(config, {}), open_saved(model.weights_place, to_train=True, download=False)).config()


def images_seen(config: Config, mode: str, images: int) -> int:
    """Return how many images the whole training schedule, or one pass of inference, processes."""
    batch = config.train.batch_size
    return schedule.total_steps(config, math.ceil(images / batch)) * batch if mode == "train" else images


def summarize(compiled: Compiled, chip: Chip, chips: int, batch: int) -> dict[str, Any]:
    needed = compiled.memory_bytes / 2**30
    summary: dict[str, Any] = {
        "batch_per_chip": batch,
        "fits": compiled.costs is not None and needed <= chip.hbm_gib,
        "hbm_gib": needed,
        "hbm_available_gib": chip.hbm_gib,
        "compile_seconds": compiled.seconds,
    }
    if not summary["fits"]:
        summary["batch_per_chip_to_try"] = _batch_to_try(batch, needed, chip.hbm_gib)
    if compiled.costs is None:
        return summary | dict.fromkeys(
            ["estimated_mcycles_per_image", "charged_mcycles_per_image", "mcycles_per_image"]
        )

    stages: dict[str, dict[str, float]] = {}
    kinds: dict[str, float] = defaultdict(float)
    for cost in compiled.costs:
        mcycles = cost.cycles / batch / 1e6
        row = stages.setdefault(cost.stage, {"estimated": 0.0, "charged": 0.0})
        row["estimated" if cost.kind == "estimate" else "charged"] += mcycles
        kinds[cost.kind] += mcycles
    sizes = defaultdict(list)
    for exchange in compiled.exchanges:
        sizes[exchange.kind].append(exchange.bytes / 2**20)
    estimated = kinds.pop("estimate", 0.0)
    charged = sum(kinds.values())
    cycles = (estimated + charged) * 1e6
    return summary | {
        "estimated_mcycles_per_image": estimated,
        "charged_mcycles_per_image": charged,
        "mcycles_per_image": estimated + charged,
        "estimated_images_per_second": chips * chip.hertz / cycles,
        "estimated_share_of_peak": compiled.flops / batch / (cycles * chip.flops_per_cycle),
        "stages": dict(sorted(stages.items(), key=lambda item: -sum(item[1].values()))),
        "charges": dict(sorted(kinds.items(), key=lambda item: -item[1])),
        "collectives": {kind: {"count": len(mib), "mib": sum(mib)} for kind, mib in sorted(sizes.items())},
    }


def _batch_to_try(batch: int, needed: float, available: float) -> int:
    """Return the largest power of two that would leave a tenth of the memory free, or 0 if there is none."""
    most = min(int(batch * 0.9 * available / needed), batch - 1)
    return 2 ** (most.bit_length() - 1) if most else 0


def describe(summary: Mapping[str, Any]) -> str:
    height, width = summary["canvas"]
    memory = f"{summary['hbm_gib']:.1f} of {summary['hbm_available_gib']:g} GiB a chip"
    step = "training" if summary["mode"] == "train" else "inference"
    lines = [
        f"One {step} step on a {summary['tpu']}: a batch of {summary['batch_per_chip']} a chip at "
        f"{height}x{width} in {summary['precision']}, compiled in {summary['compile_seconds']:.0f} s."
    ]
    if not summary["fits"]:
        batch = summary["batch_per_chip_to_try"]
        size = batch * summary["chips"] * summary["micro_batches"]
        advice = f"train.batch_size: {size} ({batch} a chip), or more train.micro_batches"
        advice = advice if batch else "a smaller image size"
        return "\n".join([*lines, f"It does not fit: it needs {memory}. Try {advice}."])

    work = "the config's schedule on" if summary["mode"] == "train" else "one pass over"
    lines += [
        f"It fits: {memory}.",
        "",
        "These are the compiler's estimates, not timings. They leave out input, and waiting for other chips.",
        f"  {summary['mcycles_per_image']:.2f} million cycles an image",
        f"  {summary['estimated_images_per_second']:.0f} images a second on the whole slice",
        f"  {summary['estimated_share_of_peak']:.1%} of a chip's peak",
        f"  {summary['estimated_hours']:.3g} hours for {work} {summary['images']:,} images",
        "",
        f"{'Mcycles an image':<18}{'estimated':>10}{'charged':>10}",
    ]
    total = {"estimated": summary["estimated_mcycles_per_image"], "charged": summary["charged_mcycles_per_image"]}
    for name, row in (*summary["stages"].items(), ("total", total)):
        lines.append(f"  {name:<16}{row['estimated']:>10.2f}{row['charged']:>10.2f}")
    lines += ["", "Charged by rule, where the compiler gives no estimate:"]
    lines += [f"  {kind:<16}{mcycles:>20.2f}" for kind, mcycles in summary["charges"].items()]
    if summary["collectives"]:
        lines += ["", "Exchanged between chips:"]
    for kind, row in summary["collectives"].items():
        lines.append(f"  {kind:<16}{counted(row['count'], 'op'):>10}, {row['mib']:.1f} MiB")
    return "\n".join(lines)
