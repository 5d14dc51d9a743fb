"""Measure the time and memory of reading a generated COCO set as large as train2017, and a tenth of it.

    python benchmarks/read_index.py

Each read is a fresh process, and includes finding and checking every image file.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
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


def measure(folder: Path) -> dict[str, float]:
    start, cpu_start = time.perf_counter(), time.process_time()
    records = read_dataset(folder).splits["train"].records
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": time.process_time() - cpu_start,
        "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "images": len(records),
        "objects": sum(len(record.annotations) for record in records),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fractions", type=float, nargs="+", default=[0.1, 1], help="of train2017's size")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.measure)))
        return 0
    print("| Images | Objects | JSON, MB | Wall, s | CPU, s | Peak memory, GiB |\n|---|---|---|---|---|---|")
    met = True
    for fraction in arguments.fractions:
        with tempfile.TemporaryDirectory() as folder:
            megabytes = generate(Path(folder), int(IMAGES * fraction), int(OBJECTS * fraction)).stat().st_size / 1e6
            result = json.loads(subprocess.check_output([sys.executable, __file__, "--measure", folder]))
        row = "| {images:,} | {objects:,} | {mb:.0f} | {seconds:.1f} | {cpu_seconds:.1f} | {peak_gib:.2f} |"
        print(row.format(mb=megabytes, **result), flush=True)
        met &= result["seconds"] < TARGET_SECONDS and result["peak_gib"] < TARGET_GIB
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
