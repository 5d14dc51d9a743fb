"""Time a training step on XLA's CPU backend beside stock torchvision's eager step.

    python benchmarks/step_time.py --data PennFudanPed

Both sides get the same model, images and optimiser, in one process, and take turns, so that a busy machine slows
both. Each timing runs from a list of decoded images to the updated weights and the loss on the host.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.transforms.functional import to_tensor

import tpu_detection
from tpu_detection.core.records import Record
from tpu_detection.data.dataset import read_dataset
from tpu_detection.data.masks import decode_mask
from tpu_detection.data.pixels.images import load_image
from tpu_detection.machine.allocator import keep_freed_memory
from tpu_detection.models.build import build_model
from tpu_detection.runtime.device import open_device
from tpu_detection.training.step import TrainStep

CONFIG = Path(__file__).parents[1] / "configs" / "finetune" / "pennfudan_r18.yaml"
WARM_UP_STEPS = 3
LR = 1e-3


def example(record: Record) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    objects = record.annotations
    return to_tensor(load_image(record.path)), {
        "boxes": torch.tensor([each.box for each in objects], dtype=torch.float32),
        "labels": torch.tensor([each.label for each in objects]),
        "masks": torch.from_numpy(np.stack([decode_mask(each, record.height, record.width) for each in objects])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the Penn-Fudan folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--config", default=CONFIG)
    parser.add_argument("--device", default="xla")
    arguments = parser.parse_args()

    keep_freed_memory()  # As the command does.
    device = open_device(arguments.device)
    torch.zeros(1, device=device.torch)  # autograd must know of XLA before its first backward pass
    config = tpu_detection.load_config(arguments.config)
    sgd: dict[str, Any] = {"momentum": config.optimizer.momentum, "weight_decay": config.optimizer.weight_decay}
    model = build_model(config, num_classes=2)
    model.object_slots = 8
    stock = tpu_detection.to_torchvision(model).train()
    optimizer = torch.optim.SGD([each for each in stock.parameters() if each.requires_grad], lr=LR, **sgd)
    step = TrainStep(model, device, config.optimizer)

    def stock_step(images: tuple, targets: tuple) -> None:
        optimizer.zero_grad()
        torch.stack(list(stock(images, targets).values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(stock.parameters(), config.optimizer.clip_norm or torch.inf)
        optimizer.step()

    def our_step(images: tuple, targets: tuple) -> None:
        batch, objects = model.pad(images, targets)
        assert objects is not None
        step(batch, objects, LR).losses.cpu()

    records = [each for each in read_dataset(arguments.data).splits["all"].records if each.width > each.height]
    seconds: dict[str, list[float]] = {"stock torchvision, eager": [], f"tpu_detection on {device.name}": []}
    for index in range(WARM_UP_STEPS + arguments.steps):
        batch = list(zip(*(example(records[(2 * index + offset) % len(records)]) for offset in (0, 1)), strict=True))
        for times, run in zip(seconds.values(), (stock_step, our_step), strict=True):
            start = time.perf_counter()
            run(*batch)
            times.append(time.perf_counter() - start)

    medians = {name: statistics.median(times[WARM_UP_STEPS:]) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name}: {median:.3f} s a step")
    stock_median, our_median = medians.values()
    print(f"ratio: {our_median / stock_median:.2f}")


if __name__ == "__main__":
    main()
