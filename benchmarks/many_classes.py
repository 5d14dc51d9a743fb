"""Measure the memory and time of `evaluate --results` on a generated set of LVIS's size.

python benchmarks/many_classes.py [--images 20000] [--classes 1203] [--task box]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from evaluator import TASKS, generate

OBJECTS_AN_IMAGE = 12.4
"""LVIS v1's validation set has 244,707 in 19,809 images."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=20_000)
    parser.add_argument("--classes", type=int, default=1203)
    parser.add_argument("--task", choices=("box", "mask"), default="box")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # Generate in another process, since a child's peak memory starts at its parent's size.
        with ProcessPoolExecutor(1) as pool:
            shape = arguments.images, TASKS[arguments.task]["field"], arguments.classes, OBJECTS_AN_IMAGE
            truth, results = pool.submit(generate, Path(folder), *shape).result()
        command = [sys.executable, "-m", "tpu_detection", "evaluate", "--json", "--results", results, "--data", truth]
        start = time.monotonic()
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            ap = json.load(process.stdout)[f"{arguments.task}_ap"]
            peak = os.wait4(process.pid, 0)[2].ru_maxrss / 2**20
    print(f"{arguments.task} AP {ap:.4f} in {time.monotonic() - start:.0f} s, with a peak of {peak:.2f} GiB")


if __name__ == "__main__":
    main()
