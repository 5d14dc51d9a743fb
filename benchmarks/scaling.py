"""Check that drawing, scoring and reading ten times as much takes at most 15 times the CPU time and the memory.

    python benchmarks/scaling.py [WORD ...]

Each size runs in a process of its own, after a small warm-up. The time is the best of three. Memory is how far the
work raises that process's resident peak, as Linux counts it. Each WORD selects the rows that contain it.
The exit code is 1 if a row is over the limit.
"""

import logging
import math
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import tifffile
from harness import command_line, in_own_process, peak_mib
from PIL import Image

from tpu_detection.config import Task
from tpu_detection.core import rle
from tpu_detection.core.records import Annotation, Detection, KeypointSchema, Record, Split
from tpu_detection.data.dataset import read_dataset
from tpu_detection.data.pixels.images import read_stored
from tpu_detection.data.pixels.tiff_pages import pages_of
from tpu_detection.evaluation.drawing import draw
from tpu_detection.evaluation.metrics import score
from tpu_detection.evaluation.mistakes import find_mistakes

WARM_UP, REPEATS = 20, 3
LEAST_MIB = 1
"""Less than this is the allocator's noise."""
PITCH, SIDE = 30, 20

Work = Callable[[], object]


def mosaic(count: int) -> tuple[Split, list[Detection]]:
    """Return one image with a grid of objects, and a detection near each."""
    rng, across = np.random.default_rng(0), math.isqrt(count) + 1
    extent, objects, found = PITCH * (across + 1), [], []
    for index in range(count):
        corner = PITCH * np.array(divmod(index, across)) + 5.0
        true, near = (
            start + SIDE * np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) for start in (corner, corner + rng.random(2) * 3)
        )
        poses = [np.column_stack([outline, [2] * 4]) for outline in (true, near)]
        objects.append(Annotation(1, tuple(true[::2].ravel().tolist()), SIDE**2, [true.ravel()], poses[0]))
        mask = rle.from_segmentation([near.ravel()], extent, extent)
        found.append(Detection(1, tuple(near[::2].ravel().tolist()), rng.random(), mask, poses[1]))
    record = Record(1, Path("mosaic.jpg"), extent, extent, tuple(objects))
    return Split((record,), ("tree",), (1,), KeypointSchema(tuple("abcd"))), found


def drawing(count: int, folder: Path) -> Work:
    split, found = mosaic(count)
    return partial(draw, Image.new("RGB", (split.records[0].width,) * 2), found, split.classes)


def scoring(task: Task, count: int, folder: Path) -> Work:
    split, found = mosaic(count)
    return partial(score, split, {1: found}, [task])


def mistakes(count: int, folder: Path) -> Work:
    split, found = mosaic(count)
    return partial(find_mistakes, split, {1: found})


def tables(count: int, folder: Path) -> Work:
    rng = np.random.default_rng(0)
    for index in range(count):
        Image.fromarray(rng.integers(0, 256, (50, 50), np.uint8)).save(folder / f"{index}.png")
        (folder / f"{index}.csv").write_text(f"filename,class,xmin,ymin,xmax,ymax\n{index}.png,cat,1,2,30,40\n")
    return partial(read_dataset, folder)


def pages(dtype: str, compression: str | None, count: int, folder: Path) -> Work:
    path = folder / "stack.tif"
    tifffile.imwrite(path, np.ones((count, 32, 32), dtype), photometric="minisblack", compression=compression)
    return lambda: sum(np.asarray(read_stored(path, page)).size for page in pages_of(path))


ROWS: dict[str, tuple[Callable[[int, Path], Work], int]] = {
    "Drawing objects": (drawing, 500),
    "Scoring one image's boxes": (partial(scoring, "box"), 500),
    "Scoring one image's masks": (partial(scoring, "mask"), 500),
    "Scoring one image's keypoints": (partial(scoring, "keypoint"), 500),
    "Finding one image's mistakes": (mistakes, 500),
    "Reading small CSV tables": (tables, 200),
    "Reading a TIFF's pages, 8 bits": (partial(pages, "uint8", None), 300),
    "Reading a TIFF's pages, 8 bits, compressed": (partial(pages, "uint8", "zlib"), 300),
    "Reading a TIFF's pages, 16 bits": (partial(pages, "uint16", None), 300),
}


def measure(row: str, count: int) -> tuple[float, float]:
    """Return the seconds of CPU time, and the MiB of memory."""
    logging.disable(logging.WARNING)
    _, first, *others = (run_once(row, size) for size in (WARM_UP, *[count] * REPEATS))
    return min(seconds for seconds, _ in (first, *others)), first[1]  # Later runs reuse the memory of the first.


def run_once(row: str, count: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        work = ROWS[row][0](count, Path(folder))
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from what is in use.
        before, start = peak_mib(), time.process_time()
        work()
        return time.process_time() - start, max(peak_mib() - before, LEAST_MIB)


def main(words: tuple[str, ...] = ("",), *, limit: float = 15) -> int:
    worst = 0.0
    print("| Work | Sizes | CPU seconds | Ratio | MiB | Ratio |\n|---|---|---|---|---|---|")
    for row, (_, count) in ROWS.items():
        if not any(word.lower() in row.lower() for word in words):
            continue
        results = [in_own_process(measure, row, size) for size in (count, 10 * count)]
        pairs = list(zip(*results, strict=True))
        cells = " | ".join(f"{few:.3g}, {many:.3g} | {many / few:.1f}" for few, many in pairs)
        print(f"| {row} | {count}, {10 * count} | {cells} |", flush=True)
        worst = max(worst, *(many / few for few, many in pairs))
    return int(worst > limit)


if __name__ == "__main__":
    command_line(main)
