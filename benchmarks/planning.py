"""Time `train --dry-run` on 100,000 images, which includes computing each image's digest.

    python benchmarks/planning.py FOLDER

It makes the set in FOLDER unless that exists, so that two checkouts can be timed on the same files.
"""

import io
import json
import time
from pathlib import Path

import numpy as np
from harness import command_line
from PIL import Image

import tpu_detection

WIDTH, HEIGHT, OBJECTS, SCENES = 320, 240, 3, 500
CONFIG = {"model": {"name": "fasterrcnn", "backbone": "resnet18"}}


def generate(folder: Path, count: int) -> None:
    """Write the data set. Encoding is slow, so a few hundred scenes repeat, with extra bytes to make files differ."""
    rng, scenes = np.random.default_rng(0), []
    for _ in range(SCENES):
        picture = Image.fromarray(rng.integers(0, 256, (30, 40, 3), np.uint8)).resize((WIDTH, HEIGHT))
        picture.save(content := io.BytesIO(), "JPEG")
        scenes.append(content.getvalue())
    folder.mkdir(parents=True)
    for key in range(count):
        (folder / f"{key}.jpg").write_bytes(scenes[key % SCENES][:-2] + str(key).encode() + b"\xff\xd9")
    boxes = rng.integers(20, 100, (count * OBJECTS, 4)).tolist()
    document = {
        "images": [{"id": key, "file_name": f"{key}.jpg", "width": WIDTH, "height": HEIGHT} for key in range(count)],
        "annotations": [
            {"id": key + 1, "image_id": key // OBJECTS, "category_id": 1, "bbox": box} for key, box in enumerate(boxes)
        ],
        "categories": [{"id": 1, "name": "object"}],
    }
    (folder / "annotations.json").write_text(json.dumps(document))


def main(folder: Path, *, images: int = 100_000) -> None:
    if not folder.exists():
        generate(folder, images)
    train = tpu_detection.train  # The import is not timed.
    start, cpu_start = time.perf_counter(), time.process_time()
    print(train(folder, config=CONFIG, device="cpu", dry_run=True)["plan"])
    print(f"{time.perf_counter() - start:.1f} s, {time.process_time() - cpu_start:.1f} s of CPU")


if __name__ == "__main__":
    command_line(main)
