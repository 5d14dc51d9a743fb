"""Time the trainer's loader on COCO images with masks at 800x1344, beside torchvision's path.

    python benchmarks/loader.py IMAGES ANNOTATIONS.json [--batch 16] [--mosaic 1]

torchvision's side is CocoDetection with its v2 wrapper, which decodes the image and whole masks, then a flip and
the detector's own resize, in one thread. Ours also pads to the canvas and stacks the batch. The images are repeated
to COCO's count. The training process reads one byte of each page of a batch, as an upload would fault them in.
"""

import os
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
from harness import command_line, peak_mib
from torchvision import datasets
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.transforms import v2

from tpu_detection import InputSpec
from tpu_detection.config import AugmentConfig
from tpu_detection.core.canvas import default_canvases, resized_size, smallest_canvas
from tpu_detection.data.augmentation.augmenter import Augmenter
from tpu_detection.data.dataset import read_dataset
from tpu_detection.data.loading.batch_maker import BatchMaker
from tpu_detection.data.loading.batch_order import BatchOrder
from tpu_detection.data.loading.examples import load_example
from tpu_detection.data.loading.loader import load_batches
from tpu_detection.wording import counted

MIN_SIZE, MAX_SIZE, SLOTS = 800, 1333, 128
COCO_IMAGES, WARM_UP_STEPS, STOCK_EPOCHS, PAGE = 118_287, 8, 5, 4096


def stock_speed(images: Path, annotations: Path) -> float:
    steps = v2.Compose(
        [v2.ToImage(), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()]
    )
    coco = datasets.CocoDetection(images, str(annotations), transforms=steps)
    coco.ids = [each for each in coco.ids if coco.coco.getAnnIds(each)]  # Its wrapper fails without objects.
    wrapped = datasets.wrap_dataset_for_transforms_v2(coco, target_keys=("boxes", "labels", "masks"))
    transform = GeneralizedRCNNTransform(MIN_SIZE, MAX_SIZE, [0.0] * 3, [1.0] * 3)
    start = time.monotonic()
    for index in [*range(len(wrapped))] * STOCK_EPOCHS:
        transform.resize(*wrapped[index])
    return STOCK_EPOCHS * len(wrapped) / (time.monotonic() - start)


def children() -> list[str]:
    return [pid for each in Path("/proc/self/task").glob("*/children") for pid in each.read_text().split()]


def children_cpu() -> float:
    """Return the seconds of user and system time that the running workers have used."""
    times = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13] for pid in children())
    return sum(int(ticks) for pair in times for ticks in pair) / os.sysconf("SC_CLK_TCK")


def measure(annotations: Path, batch: int, workers: int, steps: int, mosaic: float) -> str:
    (split,) = read_dataset(annotations).splits.values()
    records = [record for record in split.records if record.annotations]
    records *= COCO_IMAGES // len(records)
    sizes = [resized_size((record.height, record.width), MIN_SIZE, MAX_SIZE) for record in records]
    order = BatchOrder([smallest_canvas([size], default_canvases(MIN_SIZE, MAX_SIZE)) for size in sizes], batch, 0)
    read = partial(load_example, masks=True, num_keypoints=None)
    make = BatchMaker(
        read, Augmenter(AugmentConfig(mosaic=mosaic), InputSpec(MIN_SIZE, MAX_SIZE), room=SLOTS), 0, [SLOTS]
    )
    with closing(load_batches(make, records, order, range(10**6), [range(batch)], workers)) as batches:
        for step in range(-WARM_UP_STEPS, steps):
            if step == 0:
                wall, cpu, workers_cpu = time.monotonic(), time.process_time(), children_cpu()
            ((images, targets),) = next(batches)
            assert targets.masks is not None
            for tensor in (images.pixels, targets.masks):
                tensor.view(-1)[::PAGE].sum()
        wall, cpu = time.monotonic() - wall, time.process_time() - cpu
        workers_cpu, memory = children_cpu() - workers_cpu, max(map(peak_mib, children()), default=0) / 1024
    return (
        f"{counted(workers, 'worker')}: {steps * batch / wall:.0f} images a second, "
        f"{1e3 * cpu / steps / batch:.2f} ms of the training process's CPU an image"
        + (
            f", {steps * batch / workers_cpu:.0f} images in a second of a worker's CPU, its peak {memory:.2f} GiB"
            if workers_cpu
            else ""
        )
    )


def main(
    images: Path,
    annotations: Path,
    *,
    batch: int = 16,
    steps: int = 125,
    workers: tuple[int, ...] = (0, 1, 2),
    mosaic: float = 0.0,
) -> None:
    """`batch` is the batch size of one host, and `mosaic` the share of our images that are mosaics."""
    torch.set_num_threads(1)
    print(f"The libraries alone: {peak_mib() / 1024:.2f} GiB")
    for count in workers:
        print(measure(annotations, batch, count, steps, mosaic))
    if not mosaic:
        print(f"torchvision: {stock_speed(images, annotations):.0f} images a second")


if __name__ == "__main__":
    command_line(main)
