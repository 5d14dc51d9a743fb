"""Time the bootstrap of `compare`, or count how often its intervals hold the true difference.

python benchmarks/comparison.py time [--images 5000 --classes 80 --task box]
python benchmarks/comparison.py coverage [--images 40 --classes 3 --trials 500 --gain 0.3]
"""

import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from time import process_time
from typing import Literal

import numpy as np
from evaluator import TASKS, generate
from harness import command_line, peak_mib

from tpu_detection.config import Task
from tpu_detection.data.options import ReadOptions
from tpu_detection.evaluation.comparison.bootstrap import draw_counts, interval, mean_over_classes, resampled_ap
from tpu_detection.evaluation.comparison.differences import changed_images, compare_scores
from tpu_detection.evaluation.comparison.matches import Matches
from tpu_detection.evaluation.crowded import RIGHT, WRONG
from tpu_detection.inference.scoring.results_outcome import plan_results

POPULATION = 100_000


def time_two_models(images: int, classes: int, task: Task) -> None:
    with tempfile.TemporaryDirectory() as folder:
        labels, results = generate(Path(folder), images, TASKS[task]["field"], classes, TASKS[task]["objects"])
        plan = plan_results(results, labels, split=None, options=ReadOptions())
    first = replace(plan.finish(plan.truth), tasks=[task])
    second = replace(first, detections={key: found[1:] for key, found in first.detections.items()})
    print(f"{images} images, {classes} classes, {sum(map(len, first.detections.values()))} detections a model")
    for work in (compare_scores, changed_images):
        start = process_time()
        work({"first": first, "second": second})
        print(f"{work.__name__}: {process_time() - start:.1f} s of CPU")
    print(f"peak memory: {peak_mib():.0f} MiB")


def differences(random: np.random.Generator, classes: int, gain: float, counts: np.ndarray) -> list[tuple]:
    """Simulate two models at one IoU threshold. Return (differences, images with objects) overall, then by class.

    Class k is in 1/k of the images. The models share each image's and each object's difficulty, and add their own luck.
    """
    images = np.arange(len(counts))
    ease, luck = random.normal(size=len(images)), random.normal(0, 0.5, (2, len(images)))
    matches: list[dict[int, Matches]] = [{}, {}]
    for label in range(1, classes + 1):
        objects = np.repeat(images, (random.random(len(images)) < 1 / label) * (1 + random.poisson(1.5, len(images))))
        plainness = ease[objects] + random.normal(size=len(objects))
        for model, skill in enumerate((0.5, 0.5 + gain)):
            quality = skill + plainness + luck[model, objects] + random.normal(0, 0.5, len(objects))
            false = np.repeat(images, random.poisson(1 / label, len(images)))
            scores = np.append(quality, -ease[false]) + random.normal(size=len(objects) + len(false))
            outcomes = np.where(np.append(quality > 0, np.zeros(len(false), bool)), RIGHT, WRONG)
            order = np.argsort(-scores)
            owners = np.append(objects, false)[order]
            matches[model][label] = Matches(objects, owners, scores[order], outcomes[None, order])
    first, second = (resampled_ap(each, classes, counts)[0] for each in matches)
    held = [set(each.objects.tolist()) for each in matches[0].values()]
    overall = mean_over_classes(second) - mean_over_classes(first), held
    return [overall, *zip(second - first, ([each] for each in held), strict=True)]


def coverage(images: int, classes: int, trials: int, gain: float) -> None:
    random, held = np.random.default_rng(0), defaultdict(list)
    truths = [own[0] * bool(gain) for own, _ in differences(random, classes, gain, np.ones((POPULATION, 1), "f"))]
    for trial in range(trials):
        drawn = differences(random, classes, gain, draw_counts(images, seed=trial))
        for place, (truth, (own, samples)) in enumerate(zip(truths, drawn, strict=True)):
            if ends := interval(own[1:], samples):
                held["classes" if place else "overall"].append(ends[0] <= truth <= ends[1])
    print(f"{images} images, {classes} classes, true difference {truths[0]:.1f} AP")
    for kind, hits in held.items():
        print(f"{kind}: {np.mean(hits):.1%} of {len(hits)} intervals hold it")


def main(
    what: Literal["time", "coverage"],
    *,
    images: int = 40,
    classes: int = 3,
    task: Task = "box",
    trials: int = 500,
    gain: float = 0.3,
) -> None:
    """--gain is the second model's lead in the simulation. With 0 the two are equally good."""
    if what == "time":
        time_two_models(images, classes, task)
    else:
        coverage(images, classes, trials, gain)


if __name__ == "__main__":
    command_line(main)
