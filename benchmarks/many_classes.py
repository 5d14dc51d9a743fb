"""Measure the memory and time of `evaluate --results` on a generated set of LVIS's size.

python benchmarks/many_classes.py [--images 20000] [--classes 1203] [--task box]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Literal

from evaluator import TASKS, generate
from harness import command_line, in_own_process

OBJECTS_AN_IMAGE = 12.4
"""LVIS v1's validation set has 244,707 in 19,809 images."""


def main(*, images: int = 20_000, classes: int = 1203, task: Literal["box", "mask"] = "box") -> None:
    with tempfile.TemporaryDirectory() as folder:
        # Generate in another process, since a child's peak memory starts at its parent's size.
        field = TASKS[task]["field"]
        truth, results = in_own_process(generate, Path(folder), images, field, classes, OBJECTS_AN_IMAGE)
        command = [sys.executable, "-m", "tpu_detection", "evaluate", "--json", "--results", results, "--data", truth]
        start = time.monotonic()
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            ap = json.load(process.stdout)[f"{task}_ap"]
            peak = os.wait4(process.pid, 0)[2].ru_maxrss / 2**20
    print(f"{task} AP {ap:.4f} in {time.monotonic() - start:.0f} s, with a peak of {peak:.2f} GiB")


if __name__ == "__main__":
    command_line(main)
