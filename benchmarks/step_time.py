"""Time a training step on XLA's CPU backend beside stock torchvision's eager step.

    python benchmarks/step_time.py --data PennFudanPed

Both sides get the same model, images and optimiser, in one process, and take turns, so that a busy machine slows
both. Each timing runs from a list of decoded images to the updated weights and the loss on the host.
"""

import statistics
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from harness import command_line, timed
from torchvision.transforms.functional import to_tensor

import tpu_detection
from tpu_detection import ImageBatch
from tpu_detection.config import Config
from tpu_detection.core.records import Record
from tpu_detection.data.dataset import read_dataset
from tpu_detection.data.masks import decode_mask
from tpu_detection.data.pixels.images import load_image
from tpu_detection.machine.allocator import keep_freed_memory
from tpu_detection.models.build import build_model
from tpu_detection.models.detector import Detector
from tpu_detection.runtime.device import open_device
from tpu_detection.training.step import TrainStep

CONFIG = "pennfudan_r18"
WARM_UP_STEPS = 3
LR = 1e-3


def example(record: Record) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    objects = record.annotations
    return to_tensor(load_image(record.path)), {
        "boxes": torch.tensor([each.box for each in objects], dtype=torch.float32),
        "labels": torch.tensor([each.label for each in objects]),
        "masks": torch.from_numpy(np.stack([decode_mask(each, record.height, record.width) for each in objects])),
    }


def batches(data: str) -> Iterator[tuple]:
    """Yield the images and targets of two landscape images at a time, without end."""
    records = cycle(each for each in read_dataset(data).splits["all"].records if each.width > each.height)
    while True:
        yield tuple(zip(*map(example, islice(records, 2)), strict=True))


def new_model(config: Config) -> Detector:
    model = build_model(config, num_classes=2)
    model.object_slots = 8
    return model


def take_step(step: TrainStep, images: ImageBatch, targets: Any) -> None:
    step(images, targets, LR).losses.cpu()


def main(*, data: str, steps: int = 30, config: str = CONFIG, device: str = "xla") -> None:
    keep_freed_memory()  # As the command does.
    opened = open_device(device)
    torch.zeros(1, device=opened.torch)  # autograd must know of XLA before its first backward pass
    settings = tpu_detection.load_config(config)
    recipe, model = settings.optimizer, new_model(settings)
    stock = tpu_detection.to_torchvision(model).train()
    trained = [each for each in stock.parameters() if each.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=LR, momentum=recipe.momentum, weight_decay=recipe.weight_decay)

    def stock_step(images: tuple, targets: tuple) -> None:
        optimizer.zero_grad()
        torch.stack(list(stock(images, targets).values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(stock.parameters(), recipe.clip_norm or torch.inf)
        optimizer.step()

    step = TrainStep(model, opened, recipe)
    sides = stock_step, lambda *batch: take_step(step, *model.pad(*batch))
    rounds = [[timed(side, *batch) for side in sides] for batch in islice(batches(data), WARM_UP_STEPS + steps)]
    stock_median, our_median = map(statistics.median, zip(*rounds[WARM_UP_STEPS:], strict=True))
    print(f"stock torchvision, eager: {stock_median:.3f} s a step")
    print(f"tpu_detection on {opened.name}: {our_median:.3f} s a step")
    print(f"ratio: {our_median / stock_median:.2f}")


if __name__ == "__main__":
    command_line(main)
