"""Time a run's exports beside stock torchvision in eager mode, on this CPU, and score each.

    python benchmarks/export_speed.py RUN DATA EXPORT [EXPORT ...]

Each side goes from a decoded image to boxes and whole masks, one image at a time, over the validation images.
The sides take turns, and each figure is the median round. All use the run's own score threshold, and an ONNX export
uses as many threads as torch does.
"""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from harness import command_line
from PIL import Image
from torchvision.transforms.functional import to_tensor

import tpu_detection
from tpu_detection.data.dataset import read_dataset
from tpu_detection.data.pixels.images import load_image
from tpu_detection.data.reading.merging import scored_split
from tpu_detection.data.splitting.saved_split import history_in
from tpu_detection.exports.manifest import read_export_manifest
from tpu_detection.inference.exported import export_predictor
from tpu_detection.storage.location import Location

ROUNDS = 3


def stock_side(run: Path) -> Callable[[Image.Image], Any]:
    model = tpu_detection.to_torchvision(tpu_detection.load(run))
    return torch.inference_mode()(lambda image: model([to_tensor(image)]))


def export_side(folder: Path) -> Callable[[Image.Image], Any]:
    manifest = read_export_manifest(folder)
    predictor = export_predictor(folder, manifest, manifest.score_threshold)
    return lambda image: list(predictor.predict([(0, image)]))


def milliseconds(detect: Callable[[Image.Image], Any], images: list[Image.Image], cpu_time: bool = False) -> float:
    time.sleep(0.5)  # The last side's threads stop spinning.
    clock = time.process_time if cpu_time else time.perf_counter
    start = clock()
    for image in images:
        detect(image)
    return (clock() - start) * 1000 / len(images)


def main(run: Path, data: Path, exports: tuple[Path, ...], *, no_scores: bool = False, cpu_time: bool = False) -> None:
    """On a busy machine, use --cpu-time with OMP_NUM_THREADS=1."""
    split = scored_split([read_dataset(data)], None, history_in(Location.of(run)))
    images = [load_image(record.path) for record in split.records]

    sides = {run: stock_side(run)} | {each: export_side(each) for each in exports}
    for detect in sides.values():
        milliseconds(detect, images[:5])
    rounds = [[milliseconds(detect, images, cpu_time) for detect in sides.values()] for _ in range(ROUNDS)]
    medians = [statistics.median(each) for each in zip(*rounds, strict=True)]
    for folder, median in zip(sides, medians, strict=True):
        name, scores = "stock torchvision" if folder == run else str(folder), ""
        if not no_scores:
            metrics = tpu_detection.evaluate(folder, data, device="cpu")
            scores = "".join(f", {key} {value:.2f}" for key, value in metrics.items() if key.endswith("_ap"))
        print(f"{name}: {median:.0f} ms an image, {medians[0] / median:.2f}x{scores}", flush=True)


if __name__ == "__main__":
    command_line(main)
