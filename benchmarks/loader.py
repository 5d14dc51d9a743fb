"""Time the trainer's loader beside torchvision's COCO path, on one core, and watch its memory over many epochs.

    python benchmarks/loader.py IMAGES ANNOTATIONS.json

torchvision's side is CocoDetection with its v2 wrapper, which decodes the image and whole masks, then a flip and
the detector's own resize. Ours also pads to the canvas and stacks the batch.
"""

import argparse
import os
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torchvision import datasets
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.transforms import v2

from tpu_detection import InputSpec
from tpu_detection.config import AugmentConfig
from tpu_detection.core.canvas import default_canvases, resized_size, smallest_canvas
from tpu_detection.data.dataset import read_dataset
from tpu_detection.data.loading.augment import Augmenter
from tpu_detection.data.loading.batching import BatchOrder, load_batches
from tpu_detection.data.loading.examples import Example, load_example

MIN_SIZE, MAX_SIZE, SLOTS, BATCH = 800, 1333, 128, 2
ROUNDS, MEMORY_EPOCHS = 7, (5, 30, 100, 200)


def stock_epoch(images: Path, annotations: Path) -> Callable[[], int]:
    steps = v2.Compose(
        [v2.ToImage(), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()]
    )
    coco = datasets.CocoDetection(images, str(annotations), transforms=steps)
    coco.ids = [each for each in coco.ids if coco.coco.getAnnIds(each)]  # Its wrapper fails without objects.
    wrapped = datasets.wrap_dataset_for_transforms_v2(coco, target_keys=("boxes", "labels", "masks"))
    transform = GeneralizedRCNNTransform(MIN_SIZE, MAX_SIZE, [0.0] * 3, [1.0] * 3)

    def epoch() -> int:
        for index in range(len(wrapped)):
            transform.resize(*wrapped[index])
        return len(wrapped)

    return epoch


def our_epoch(annotations: Path) -> Callable[[], int]:
    (split,) = read_dataset(annotations).splits.values()
    records = [record for record in split.records if record.annotations]
    sizes = [resized_size((record.height, record.width), MIN_SIZE, MAX_SIZE) for record in records]
    order = BatchOrder([smallest_canvas([size], default_canvases(MIN_SIZE, MAX_SIZE)) for size in sizes], BATCH, 0)
    augment = Augmenter(AugmentConfig(), InputSpec(MIN_SIZE, MAX_SIZE))

    def load(index: int) -> Example:
        return load_example(records[index], masks=True, num_keypoints=None)

    def epoch() -> int:
        batches = load_batches(load, augment, order, range(order.steps_per_epoch), SLOTS, [range(BATCH)])
        return sum(len(images.pixels) for ((images, _),) in batches)

    ((images, targets),) = next(load_batches(load, augment, order, range(1), SLOTS, [range(BATCH)]))
    sent = sum(each.nbytes for each in (*images, *targets) if each is not None) / BATCH
    print(f"An example on a {tuple(images.pixels.shape[2:])} canvas with {SLOTS} slots: {sent / 1e6:.1f} MB")
    return epoch


def images_per_second(epoch: Callable[[], int]) -> float:
    start = time.process_time()
    return epoch() / (time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("annotations", type=Path)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)

    ours = our_epoch(arguments.annotations)
    for epoch in range(1, MEMORY_EPOCHS[-1] + 1):
        ours()
        if epoch in MEMORY_EPOCHS:
            print(
                f"Peak memory after {epoch} epochs: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB"
            )
    sides = {"torchvision": stock_epoch(arguments.images, arguments.annotations), "ours": ours}
    rounds = [[images_per_second(epoch) for epoch in sides.values()] for _ in range(ROUNDS)]
    rates = [statistics.median(each) for each in zip(*rounds, strict=True)]
    for name, rate in zip(sides, rates, strict=True):
        print(f"{name}: {rate:.0f} images a second of one core")
    print(f"ratio: {rates[1] / rates[0]:.1f}")


if __name__ == "__main__":
    main()
