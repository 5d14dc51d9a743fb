"""Matching among neighbours gives the figures of the table of all pairs."""

import tracemalloc

import numpy as np
import pytest

from tests.evaluation.scenes import found, split_of, thing
from tpu_detection.core.records import KeypointSchema
from tpu_detection.evaluation import crowded
from tpu_detection.evaluation.metrics import score
from tpu_detection.evaluation.mistakes import find_mistakes


@pytest.mark.parametrize("task", ["box", "mask", "keypoint"])
@pytest.mark.parametrize(("seed", "limit"), [(0, 100), (1, 100), (2, 7)])
def test_the_figures_are_the_same_with_ties_crowds_and_sizes(monkeypatch, task, seed, limit):
    rng, objects, detections = np.random.default_rng(seed), {}, {}

    def place():
        x, y, side = *rng.integers(0, 5, 2).tolist(), int(rng.choice([4, 8, 10, 30, 34]))
        pose = np.column_stack([rng.integers(0, 2, (3, 2)) + np.array([x, y]), 2 * (rng.random(3) < 0.6)])
        return {"label": int(rng.integers(1, 3)), "x": x, "y": y, "side": side, "keypoints": pose.astype(float)}

    for image, (count, guesses) in enumerate([(40, 60), (0, 5), (5, 0), (20, 30)]):
        objects[image] = [thing(**place(), crowd=rng.random() < 0.05) for _ in range(count)]
        detections[image] = [found(**place(), score=rng.integers(1, 6) / 5) for _ in range(guesses)]
    split = split_of(objects, keypoints=KeypointSchema(("a", "b", "c")))
    expected = score(split, detections, [task], limit)
    monkeypatch.setattr(crowded, "_MOST_PAIRS", -1)
    scores = score(split, detections, [task], limit)
    assert 0 < scores.summary[f"{task}_ap"] < 100 and scores.summary == pytest.approx(expected.summary, abs=1e-9)
    np.testing.assert_allclose(scores.precision[task], expected.precision[task], atol=1e-12)


def test_a_chain_of_overlapping_objects_needs_no_table_of_all_pairs():
    count = 1500
    split = split_of({1: [thing(1, 3 * n, 0) for n in range(count)]})
    detections = {1: [found(1, 3 * n, 0) for n in range(count)]}
    tracemalloc.start()
    try:
        summary, mistakes = score(split, detections, ["box"]).summary, find_mistakes(split, detections)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert summary["box_ap"] == 100 and mistakes.confusion == {(1, 1): count} and peak < 4 * count**2
