"""Measure how much one image with 3,000 objects slows the steps on other images, with the automatic settings.

python benchmarks/crowded_image.py [--device xla]
"""

import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from harness import command_line

import tpu_detection
from tpu_detection.data.synthetic import write_shapes

SIDE = 256


class StepTimes(tpu_detection.Callback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step(self, run: tpu_detection.RunView, result: tpu_detection.StepResult) -> None:
        self.seconds.append(result.seconds)


def crowd(file: Path, objects: int) -> None:
    """Fill the second image, which `val_every` does not hold out."""
    document = json.loads(file.read_text())
    for x, y in np.random.default_rng(0).uniform(0, SIDE - 12, (objects, 2)).tolist():
        outline = [x, y, x + 12, y, x + 12, y + 12, x, y + 12]
        document["annotations"].append({"image_id": 2, "category_id": 2, "segmentation": [outline]})
    file.write_text(json.dumps(document))


def main(*, device: str = "xla", config: str | None = None, images: int = 60, objects: int = 3000) -> None:
    for is_crowded in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            write_shapes(data := Path(folder, "data"), images, size=(SIDE, SIDE))
            if is_crowded:
                crowd(data / "annotations.json", objects)
            times, run = StepTimes(), Path(folder, "run")
            settings: dict[str, Any] = {"epochs": 1, "image_size": SIDE, "overrides": {"data.val_every": 20}}
            tpu_detection.train(data, run, config=config, device=device, callbacks=[times], **settings)
            proposals = dict(tpu_detection.load_config(run / "config.yaml").model.options)["rpn_post_nms_top_n_train"]
        median = statistics.median(times.seconds)
        print(f"{'With' if is_crowded else 'Without'} it: a median step of {median:.2f} s, {proposals} proposals")


if __name__ == "__main__":
    command_line(main)
