"""Measure the time and memory of reading a generated COCO set as large as train2017, and a tenth of it.

    python benchmarks/read_index.py

Each read is a fresh process, and includes finding and checking every image file.
"""

import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from harness import command_line, in_own_process, peak_mib
from PIL import Image

from tpu_detection.data.dataset import read_dataset

IMAGES, OBJECTS = 118_000, 860_000
WIDTH, HEIGHT = 640, 480
TARGET_SECONDS, TARGET_GIB = 60, 4
LINKS_A_FILE = 1000


def shapes(count: int) -> list[str]:
    """Return annotations' geometry as JSON: 1% crowds, and otherwise one or two polygons of 8 to 48 points."""
    rng = np.random.default_rng(0)
    texts = []
    for index in range(count):
        corner, size = rng.uniform(0, 200, 2).round(2), rng.uniform(20, 250, 2).round(2)
        entry: dict[str, Any] = {"bbox": [*corner, *size], "area": size.prod() / 2, "iscrowd": int(index % 100 == 0)}
        if entry["iscrowd"]:
            entry["segmentation"] = {"size": [HEIGHT, WIDTH], "counts": [HEIGHT - 80, 80] * WIDTH}
        else:
            parts = [corner + size * rng.random((rng.integers(8, 49), 2)) for _ in range(1 + (index % 7 == 0))]
            entry["segmentation"] = [part.round(2).ravel().tolist() for part in parts]
        texts.append(json.dumps(entry, separators=(",", ": "))[1:])
    return texts


def generate(folder: Path, images: int, objects: int) -> Path:
    (folder / "train2017").mkdir()
    names = [f"{key:012}.jpg" for key in range(images)]
    for key, name in enumerate(names):
        if key % LINKS_A_FILE:  # Hard links, to spare the disk.
            os.link(folder / "train2017" / names[key - key % LINKS_A_FILE], folder / "train2017" / name)
        else:
            Image.new("RGB", (WIDTH, HEIGHT)).save(folder / "train2017" / name)
    head = {
        "images": [{"id": key, "file_name": name, "width": WIDTH, "height": HEIGHT} for key, name in enumerate(names)],
        "categories": [{"id": key, "name": f"class {key}"} for key in range(80)],
    }
    geometry = shapes(9973)
    path = folder / "instances_train2017.json"
    with path.open("w") as file:
        file.write(json.dumps(head)[:-1] + ', "annotations": [')
        for key in range(objects):
            ids = f'"id": {key}, "image_id": {key % images}, "category_id": {key % 80}'
            file.write(f"{',' if key else ''}{{{ids},{geometry[key % len(geometry)]}")
        file.write("]}")
    return path


def measure(folder: str) -> tuple[int, int, float, float, float]:
    """Return the numbers of images and objects, the seconds of wall and CPU time, and the peak in GiB."""
    start, cpu_start = time.perf_counter(), time.process_time()
    records = read_dataset(folder).splits["train"].records
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_start
    return len(records), sum(len(record.annotations) for record in records), seconds, cpu, peak_mib() / 1024


def main(*, fractions: tuple[float, ...] = (0.1, 1)) -> int:
    print("| Images | Objects | JSON, MB | Wall, s | CPU, s | Peak memory, GiB |\n|---|---|---|---|---|---|")
    met = True
    for fraction in fractions:
        with tempfile.TemporaryDirectory() as folder:
            megabytes = generate(Path(folder), int(IMAGES * fraction), int(OBJECTS * fraction)).stat().st_size / 1e6
            images, objects, seconds, cpu, gib = in_own_process(measure, folder)
        print(f"| {images:,} | {objects:,} | {megabytes:.0f} | {seconds:.1f} | {cpu:.1f} | {gib:.2f} |", flush=True)
        met &= seconds < TARGET_SECONDS and gib < TARGET_GIB
    return 0 if met else 1


if __name__ == "__main__":
    command_line(main)
