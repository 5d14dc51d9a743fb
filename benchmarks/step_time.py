"""Time a training step beside the eager step of the stock model, which is torchvision's or transformers'.

    python benchmarks/step_time.py pennfudan_r18 PennFudanPed --weights RUN --device xla --set KEY=VALUE

The sides get the same weights, batches and optimiser settings, in one process, and take turns, so that a busy machine
slows them all. A timing runs from a batch that is resized and ready to the updated weights. The batches are those that
`train` would make, and the stock model pads them only as far as it needs. Give trained weights, since a new R-CNN has
few positive RoIs. The learning rate is 0, so they stay as they are.
"""

import copy
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
import yaml
from harness import command_line, timed
from stock_training import Transformers, initial_model
from torch import Tensor
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import tpu_detection
from tpu_detection.config import Config, parse_config
from tpu_detection.core.structures import INSIDE, ImageBatch, Instances
from tpu_detection.data.for_training import Needs, from_files
from tpu_detection.data.loading.batch_maker import BatchMaker
from tpu_detection.data.loading.batch_order import BatchOrder
from tpu_detection.data.loading.loader import load_batches
from tpu_detection.data.training_data import TrainingData
from tpu_detection.machine.allocator import keep_freed_memory
from tpu_detection.models.detector import Detector
from tpu_detection.models.detr.base import SetDetector
from tpu_detection.runtime.device import Device, open_device
from tpu_detection.training.planning.plan import training_canvases
from tpu_detection.training.step import TrainStep

Step = Callable[[ImageBatch, Instances], float]
"""It trains on a batch, and returns the seconds that this took."""


def batches(config: Config, data: TrainingData, count: int) -> Iterator[tuple[ImageBatch, Instances]]:
    size, seed = config.train.batch_size, config.train.seed
    order = BatchOrder(training_canvases(config, data), size, seed)
    make = BatchMaker(data.read, data.augmenter(config), seed, data.slot_counts(config))
    return (batch for (batch,) in load_batches(make, data.examples, order, range(count), [range(size)]))


def as_lists(batch: ImageBatch, objects: Instances) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    """Undo the padding, and paste each mask's raster into the image, as the stock model wants them."""
    images, targets = [], []
    for row, (height, width) in enumerate(batch.sizes.tolist()):
        own = {key: each[row][objects.valid[row]] for key, each in objects._asdict().items() if each is not None}
        target = {key: own[key] for key in ("boxes", "keypoints") if key in own} | {"labels": own["labels"].long()}
        if "masks" in own:
            masks = torch.zeros(len(own["masks"]), *batch.pixels.shape[2:], dtype=torch.uint8)
            for mask, raster, window in zip(masks, own["masks"], own["mask_windows"].int().tolist(), strict=True):
                part = mask[max(window[1], 0) : window[3], max(window[0], 0) : window[2]]
                part.copy_(F.interpolate(raster[None, None], part.shape)[0, 0] > INSIDE // 2)
            target["masks"] = masks[:, :height, :width].contiguous()
        images.append(batch.pixels[row, :, :height, :width] / 255)
        targets.append(target)
    return images, targets


def stock_step(stock: Any, config: Config, precision: str, layout: torch.memory_format) -> Step:
    model, settings = copy.deepcopy(stock).train().to(memory_format=layout), config.optimizer
    weights = [each for each in model.parameters() if each.requires_grad]
    options: dict[str, Any] = {"lr": 0, "weight_decay": settings.weight_decay}
    is_adamw = settings.name == "adamw"
    optimizer = torch.optim.AdamW(weights, **options) if is_adamw else torch.optim.SGD(weights, momentum=0.9, **options)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(settings.ema)) if settings.ema else None

    def step(batch: ImageBatch, objects: Instances) -> float:
        images, targets = as_lists(batch, objects)
        start = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, precision == "bf16"):
            losses = model(images, targets)
        torch.stack(list(losses.values())).sum().backward()
        if settings.clip_norm:
            torch.nn.utils.clip_grad_norm_(weights, settings.clip_norm)
        optimizer.step()
        if average:
            average.update_parameters(model)
        return time.perf_counter() - start

    return step


def planned(
    config: str, data: str, device: str, weights: str | None = None, settings: Sequence[str] = ()
) -> tuple[Config, TrainingData, Detector]:
    """Return the config, the data and the initial model of the run that `train` would make."""
    overrides = {key: yaml.safe_load(value) for key, _, value in (each.partition("=") for each in settings)}
    plan = tpu_detection.train(data, config=config, weights=weights, device=device, overrides=overrides, dry_run=True)
    chosen = parse_config(plan["config"], config)
    read = from_files(data, Needs(chosen.data, chosen.model.task))
    model = initial_model(chosen, read)
    model.head_slots = chosen.train.head_slots or None
    return chosen, read, model


def our_step(model: Detector, config: Config, device: Device) -> Step:
    step = TrainStep(model, device, config.optimizer)

    def finished(batch: ImageBatch, objects: Instances) -> None:
        step(batch, objects, 0.0).losses.cpu()
        device.wait()

    return partial(timed, finished)


def main(
    config: str,
    data: str,
    *,
    weights: str | None = None,
    device: Literal["cpu", "xla"] = "cpu",
    precision: Literal["fp32", "bf16"] = "fp32",
    set: tuple[str, ...] = (),
    channels_last: tuple[str, ...] = ("bf16",),
    steps: int = 20,
) -> None:
    """--channels-last names the precisions in which the stock model is also timed with that memory format."""
    keep_freed_memory()  # As the command does. It serves every side.
    opened = open_device(device, precision)
    torch.zeros(1, device=opened.torch)  # autograd must know of XLA before its first backward pass.
    chosen, read, model = planned(config, data, device, weights, set)
    stock = Transformers(model) if isinstance(model, SetDetector) else tpu_detection.to_torchvision(model)
    sides = {"stock": stock_step(stock, chosen, precision, torch.contiguous_format)}
    for each in channels_last:
        sides[f"stock in {each} and channels-last"] = stock_step(stock, chosen, each, torch.channels_last)
    sides["ours"] = our_step(model, chosen, opened)

    seconds: dict[str, list[float]] = {name: [] for name in sides}
    warm = []
    for batch, objects in list(batches(chosen, read, steps)):
        if (shapes := (batch.pixels.shape, objects.valid.shape)) not in warm:
            warm.append(shapes)
            for step in [*sides.values(), sides["ours"]]:  # Ours compiles in its first step, and is traced in two.
                step(batch, objects)
        for name, step in sides.items():
            seconds[name].append(step(batch, objects))
    ours = seconds.pop("ours")
    print(f"ours: {statistics.fmean(ours):.3f} s a step")
    for name, times in seconds.items():
        median = statistics.median(one / other for one, other in zip(ours, times, strict=True))
        print(f"{name}: {statistics.fmean(times):.3f} s; ratio {sum(ours) / sum(times):.2f}, median {median:.2f}")


if __name__ == "__main__":
    command_line(main)
