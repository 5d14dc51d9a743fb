"""A resample's AP is that of a set in which the images are really repeated, and the interval holds the truth."""

from dataclasses import replace

import numpy as np
import pytest

from tests.evaluation.scenes import found, split_of, thing
from tpu_detection.core.records import KeypointSchema
from tpu_detection.evaluation.comparison import bootstrap
from tpu_detection.evaluation.comparison.bootstrap import draw_counts, interval, mean_over_classes, resampled_ap
from tpu_detection.evaluation.comparison.matches import Matches, class_matches
from tpu_detection.evaluation.metrics import score
from tpu_detection.evaluation.outcome import Outcome


def tangled_scenes(levels):
    """Return overlapping objects with crowds and unlabelled keypoints. Only image 3 has class 3, and none class 4."""
    rng, objects, detections = np.random.default_rng(levels), {}, {}

    def place(labels):
        x, y, side = *rng.integers(0, 5, 2).tolist(), int(rng.choice([8, 10, 30, 34]))
        pose = np.column_stack([rng.integers(0, 2, (3, 2)) + np.array([x, y]), 2 * (rng.random(3) < 0.6)])
        return {"label": int(rng.integers(1, labels + 1)), "x": x, "y": y, "side": side, "keypoints": pose * 1.0}

    # The ids are out of order, since it is their order that breaks ties.
    for image, (count, guesses) in {7: (9, 30), 2: (0, 5), 9: (5, 0), 3: (12, 30), 5: (6, 12)}.items():
        objects[image] = [thing(**place(3 if image == 3 else 2), crowd=rng.random() < 0.15) for _ in range(count)]
        detections[image] = [found(**place(4), score=rng.integers(1, levels + 1) / levels) for _ in range(guesses)]
    return split_of(
        objects, tuple("abcd"), (1, 2, 3, 4), KeypointSchema(("a", "b", "c"), sigmas=(0.1,) * 3)
    ), detections


def repeated(split, detections, counts):
    copies = [
        (replace(record, image_id=100 * record.image_id + copy), detections[record.image_id])
        for record, count in zip(split.records, counts, strict=True)
        for copy in range(int(count))
    ]
    return replace(split, records=tuple(each for each, _ in copies)), {each.image_id: own for each, own in copies}


@pytest.mark.parametrize("task", ["box", "mask", "keypoint"])
@pytest.mark.parametrize(("levels", "limit"), [(1, None), (4, 5), (10**6, None)])
def test_a_resample_scores_as_repeated_images_do(monkeypatch, task, levels, limit):
    monkeypatch.setattr(bootstrap, "_CELLS_AT_ONCE", 20)
    split, detections = tangled_scenes(levels)
    counts = np.column_stack([draw_counts(5, 3), [4, 1, 0, 0, 0]])
    ap = resampled_ap(class_matches(Outcome(split, detections, [task], None), task, limit), 4, counts)
    for column, own in enumerate(counts.T):
        expected = score(*repeated(split, detections, own), [task], limit)
        np.testing.assert_allclose(ap[..., column], 100 * expected.precision[task].mean(axis=1), atol=1e-9)
        assert mean_over_classes(ap.mean(axis=0))[column] == pytest.approx(expected.summary[f"{task}_ap"])
    assert ap[0, 0, 0] > 0 and not np.isnan(ap[0, 2, 0]) and np.isnan(ap[:, 2, -1]).all()


def test_crowded_images_raise_the_limit_as_in_evaluate():
    split = split_of({1: [thing(1, 12 * n, 0) for n in range(240)], 2: [thing(1, 0, 0)]})
    detections = {1: [found(1, 12 * n + n % 3, 0, score=1 - n / 500) for n in range(240)], 2: [found(1, 30, 0)]}
    counts = np.array([[1, 2], [1, 3]], np.float32)
    ap = resampled_ap(class_matches(Outcome(split, detections, ["box"], None), "box"), 2, counts)[:, 0]
    expected = [score(*repeated(split, detections, own), ["box"]).summary["box_ap"] for own in counts.T]
    assert ap.mean(axis=0) == pytest.approx(expected) and ap[0, 0] > 98


def test_the_draws_are_seeded_and_each_has_as_many_images_as_the_set():
    counts = draw_counts(40)
    assert counts.shape == (40, 1001) and (counts[:, 0] == 1).all() and (counts.sum(axis=0) == 40).all()
    assert (counts == draw_counts(40)).all() and counts[:, 1:].var() == pytest.approx(39 / 40, rel=0.05)


def test_the_interval_holds_the_true_difference_about_as_often_as_it_says():
    rng = np.random.default_rng(0)

    def differences(images, counts):
        """Two models find an image's three objects more or less easily, as its difficulty has it."""
        owners, ease, aps = np.repeat(np.arange(images), 3), rng.normal(size=images), []
        for skill in (0.0, 0.5):
            quality = ease[owners] + skill + rng.normal(size=len(owners))
            order = np.argsort(-(scores := quality + rng.normal(size=len(owners))))
            matches = Matches(owners, owners[order], scores[order], (quality[None, order] > 0).astype(np.int8))
            aps.append(resampled_ap({1: matches}, 1, counts)[0, 0])
        return aps[1] - aps[0]

    truth, counts = differences(100_000, np.ones((100_000, 1), np.float32))[0], draw_counts(30, 400)
    ends = np.array([interval(differences(30, counts)[1:], [range(30)]) for _ in range(200)])
    assert 0.91 <= np.mean((ends[:, 0] < truth) & (truth < ends[:, 1])) <= 0.985


def test_few_images_of_a_class_widen_the_interval_and_too_few_give_none():
    differences = np.linspace(-1, 1, 1001)
    many, rare = (interval(differences, [range(5000), range(images)]) for images in (5000, 3))
    assert many == pytest.approx((-0.95, 0.95), abs=1e-3) and rare[0] < -0.98 and rare[1] > 0.98
    assert interval(differences, [range(9), range(4), ()]) is None
