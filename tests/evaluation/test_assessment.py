"""Each class's figures, and the choice of score thresholds."""

import json
import pickle

import numpy as np
import pytest

from tests.evaluation.scenes import found, split_of, thing
from tpu_detection.commands.score_table import describe
from tpu_detection.core.thresholds import Thresholds
from tpu_detection.evaluation.assessment import assess
from tpu_detection.evaluation.metrics import score
from tpu_detection.evaluation.outcome import Outcome
from tpu_detection.evaluation.tally import Tally


def assessed(classes, floor=0.05, **arguments):
    """Give each class the scores of its right and of its wrong detections. Each right one has an image of its own."""
    objects, detections = {}, {}
    for label, (right, wrong) in enumerate(classes.values(), 1):
        for each in right:
            objects[key := len(objects)], detections[key] = [thing(label, 0, 0)], [found(label, 0, 0, score=each)]
        detections[0] += [found(label, 40, 40, score=each) for each in wrong]
    split = split_of(objects, tuple(classes), tuple(range(len(classes))))
    outcome = Outcome(split, detections, ["box"], None)
    return assess(outcome, score(split, detections, ["box"]), floor=floor, **arguments)


MIXED = {"sure": ([0.9] * 12, [0.7] * 6), "shy": ([0.3] * 12, [0.1] * 6), "rare": ([0.07], []), "ghost": ([], [0.95])}


def test_a_class_gets_the_middle_of_its_own_plateau_unless_it_is_rare():
    result = assessed(MIXED)
    assert result.thresholds == Thresholds(0.2, {"sure": 0.8, "shy": 0.2, "rare": 0.2, "ghost": 0.2})
    figures = [(row["objects"], row["precision"], row["recall"]) for row in result.classes.values()]
    assert figures == [(12, 1, 1), (12, 1, 1), (1, None, 0), (0, 0, None)]
    assert (result.overall["precision"], result.single_threshold["precision"]) == (24 / 25, 24 / 31)
    assert [row["box_ap"] for row in result.classes.values()] == pytest.approx([100, 100, 100, None])


def test_the_widest_of_two_plateaus_wins():
    tally = Tally(np.array([0.45, 0.9]), np.array([0.1, 0.5, 0.5]), objects=2)
    assert tally.curves(np.array([0.2, 0.6]))[2].tolist() == [2 / 3, 2 / 3] and tally.best_f1() == 0.7


def test_no_threshold_lies_under_the_scores_that_were_dropped():
    perfect = {"cat": ([0.61] * 12, [])}
    assert [assessed(perfect, floor).thresholds.overall for floor in (0, 0.5, None)] == [0.31, 0.55, 0.6]
    assert assessed(perfect, 0.5, target_precision=0.9).thresholds.overall == 0.5


def test_given_thresholds_are_not_fitted():
    result = assessed(MIXED, chosen=Thresholds(0.5, {"shy": 0.05}), source="given")
    assert [row["precision"] for row in result.classes.values()] == [2 / 3, 2 / 3, None, 0]
    assert result.thresholds == assessed(MIXED).thresholds


def test_a_target_gets_the_lowest_threshold_that_reaches_it_or_a_plain_no():
    classes = {"cat": ([0.9995, 0.9994, 0.6], [0.9991, 0.8, 0.5]), "dog": ([0.5], [0.9])}
    result = assessed(classes, target_precision=0.6, source="target")
    assert result.thresholds == Thresholds(0.9, {"cat": 0.5, "dog": 1}) and result.unreached == {"dog": 0.5}
    assert "cannot reach 60%, and keep nothing: dog (at most 50.0%)" in describe(result.to_dict())
    assert assessed(classes, target_precision=1).thresholds.of("cat") == 0.9991
    hopeless = assessed({"dog": classes["dog"]}, target_precision=0.6, source="target")
    assert "No single threshold for all classes reaches" in describe(hopeless.to_dict())


def test_the_result_is_still_a_flat_dict_of_numbers():
    result = pickle.loads(pickle.dumps(assessed(MIXED)))
    assert all(key.startswith("box_") and isinstance(value, float) for key, value in result.items())
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["thresholds"]["classes"]["sure"] == 0.8


def test_the_text_shows_the_weakest_of_many_classes_and_keeps_names_inert():
    classes = {f"c{number}": ([0.9], []) for number in range(40)} | {"\x1b[2J猫": ([0.2], [0.9])}
    header, weakest, *rest = describe(assessed(classes).to_dict()).split("\n\n")[1].splitlines()
    assert weakest.split() == ["\\x1b[2J猫", "1", "50.0", "0.12", "50.0%", "100.0%"] and len(weakest) + 1 == len(header)
    assert len(rest) == 31 and "11 further classes" in rest[-2] and rest[-1].split()[:2] == ["(all)", "41"]
