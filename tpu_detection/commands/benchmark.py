"""`doctor --benchmark`: time the standard training step on generated data, beside the estimate for its chip."""

import json
import statistics
import time
from pathlib import Path
from typing import Any

import torch

from tpu_detection.commands.doctor_checks import SMALL_CONFIG
from tpu_detection.config import Config, load_config
from tpu_detection.core.canvas import Size
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.machine.pci import tpu_chips
from tpu_detection.models.build import build_model
from tpu_detection.runtime.audit import audit
from tpu_detection.runtime.device import Device
from tpu_detection.runtime.memory import explaining_lack_of_memory, peak_host_memory
from tpu_detection.runtime.offline.chips import CHIPS
from tpu_detection.training.blank_step import blank_batch, step_canvas
from tpu_detection.training.step import TrainStep

STANDARD, STANDARD_BATCH = "maskrcnn_r50_fpn_v5e", 8
ESTIMATES = Path(__file__).with_name("standard_estimates.json")
"""The estimated Mcycles per image on each chip. `python benchmarks/tpu_cycles.py train` writes the v5e's."""
_OBJECTS = 7
"""The objects in each generated image. That is COCO's average."""
_WARM_UP, _ROUNDS, _STEPS_A_ROUND = 2, 5, 4


def benchmark(device: Device) -> dict[str, Any]:
    """Time the standard training step. Without a TPU that takes minutes, so a small model is timed instead."""
    is_tpu = device.is_tpu and not device.front_end.runs_on_the_cpu_backend()
    config, batch = (load_config(STANDARD), STANDARD_BATCH) if is_tpu else (SMALL_CONFIG, 1)
    with explaining_lack_of_memory("The standard step does not fit in this chip's memory."):
        first, seconds, fallbacks = _time_steps(config, device.at_precision("bf16"), batch)
    chip = next(iter(tpu_chips()), "unknown") if is_tpu else device.name
    result = {
        "version": 1,
        "model": STANDARD if is_tpu else "a small stand-in, since this is no TPU",
        "device": chip,
        "chips": device.chips,
        "batch_per_chip": batch,
        "precision": "bf16",
        "first_step_seconds": round(first, 1),
        "step_seconds": round(seconds, 5),
        "images_per_second_per_chip": round(batch / seconds, 2),
        "fallbacks": fallbacks,
        "front_end": device.front_end.name,
        "peak_host_gib": round(peak_host_memory() / 2**30, 1),
    }
    estimates = json.loads(ESTIMATES.read_bytes())
    throughputs = {name: round(CHIPS[name].hertz / 1e6 / mcycles, 1) for name, mcycles in estimates.items()}
    result["estimated_images_per_second_per_chip"] = throughputs
    result["measured_over_estimated"] = round(batch / seconds / throughputs[chip], 3) if chip in throughputs else None
    return result


def describe(result: dict[str, Any]) -> str:
    throughputs, ratio = result["estimated_images_per_second_per_chip"], result["measured_over_estimated"]
    measured = f"{result['images_per_second_per_chip']:.1f} images a second a chip with {result['model']}"
    if ratio is not None:
        return f"{measured}, which is {ratio:.2f} times our estimate of {throughputs[result['device']]}"
    estimates = ", ".join(f"{each} on a {name}" for name, each in throughputs.items())
    return f"{measured}. We estimate {STANDARD} at {estimates}"


def _time_steps(config: Config, device: Device, per_chip: int) -> tuple[float, float, int]:
    """Return the seconds of the first step and of a steady one, and the number of fallbacks.

    The times include sending the batch to the device, but not loading it.
    """
    model = build_model(config, config.model.num_classes or 3, load_weights=False)
    for name, buffer in model.named_buffers():
        if name.endswith("bn3.weight"):  # Otherwise random weights overflow, and NMS has nothing to do.
            buffer.fill_(0.1)
    rows = per_chip * device.chips // device.hosts.count
    batch = _generated(config, rows, step_canvas(config, "train"))
    step = TrainStep(model, device, config.optimizer)

    def timed(steps: int) -> float:
        start = time.perf_counter()
        [step(*batch, 0.0) for _ in range(steps)][-1].losses.cpu()
        return (time.perf_counter() - start) / steps

    with audit(lines=False) as report:
        first = timed(1)
        timed(_WARM_UP)
        seconds = statistics.median(timed(_STEPS_A_ROUND) for _ in range(_ROUNDS))
    return first, seconds, report.fallback_count


def _generated(config: Config, rows: int, canvas: Size) -> tuple[ImageBatch, Instances]:
    images, targets = blank_batch(config, "train", rows, canvas)
    assert targets.labels is not None and targets.masks is not None and targets.mask_windows is not None
    generator = torch.Generator().manual_seed(0)
    images.pixels.random_(256, generator=generator)
    corners, sides = torch.rand(2, rows, _OBJECTS, 2, generator=generator) * torch.tensor(canvas[::-1]) / 2
    boxes = torch.cat([corners, corners + sides.clamp(min=8)], -1).round()
    targets.boxes[:, :_OBJECTS] = targets.mask_windows[:, :_OBJECTS] = boxes
    targets.valid[:, :_OBJECTS], targets.labels[:, :_OBJECTS], targets.masks[:, :_OBJECTS] = True, 1, 255
    return images, targets
