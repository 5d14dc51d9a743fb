import numpy as np
import pytest
import torch

from tests.evaluation.scenes import found, split_of, thing
from tpu_detection.core.records import KeypointSchema
from tpu_detection.errors import InputError
from tpu_detection.evaluation.metrics import detection_limit, score

POSE = np.array([[6.0, 6, 2], [14, 6, 2], [10, 14, 1]])
POSED = split_of({1: [thing(1, 5, 5, keypoints=POSE)]}, keypoints=KeypointSchema(("a", "b", "c")))


@pytest.mark.parametrize("detections", [{}, {1: []}])
def test_no_detections_score_zero(detections):
    summary = score(POSED, detections, ["box", "mask", "keypoint"]).summary
    assert {"box_ap", "mask_ap50", "keypoint_ap"} <= summary.keys()
    assert set(summary.values()) == {0}


def test_no_objects_score_zero_and_say_why(caplog):
    assert score(split_of({1: []}), {1: [found(1, 5, 5)]}, ["box", "mask"]).summary["mask_ap"] == 0
    assert "no labelled objects" in caplog.text


def test_an_image_without_detections_counts_as_missed():
    split = split_of({1: [thing(1, 5, 5)], 2: [thing(1, 5, 5)]})
    assert score(split, {1: [found(1, 5, 5)]}, ["box"]).summary["box_ar"] == 50


@pytest.mark.parametrize(("limit", "recall"), [(30, 20), (100, 200 / 3), (300, 100)])
def test_any_limit_on_detections_gives_the_real_ap(limit, recall, caplog):
    corners = [(x * 5, y * 5) for x in range(15) for y in range(10)]
    split = split_of({1: [thing(1, x, y, side=4) for x, y in corners]})
    summary = score(split, {1: [found(1, x, y, side=4) for x, y in corners]}, ["box"], limit).summary
    assert summary["box_ar"] == pytest.approx(recall)
    assert summary["box_ap"] == pytest.approx(100 * (int(recall) + 1) / 101)
    assert ("150 objects of one class" in caplog.text) == (limit < 150)


@pytest.mark.parametrize(
    ("cats", "dogs", "task", "limit"),
    [(100, 100, "box", 100), (101, 0, "box", 400), (20, 0, "keypoint", 100), (21, 0, "keypoint", 200)],
)
def test_the_limit_is_cocos_until_it_would_cut(cats, dogs, task, limit):
    objects = [thing(label, 5, 5, keypoints=POSE) for label in [1] * cats + [2] * dogs]
    split = split_of({1: [*objects, thing(1, 5, 5, crowd=True)]}, keypoints=POSED.keypoints)
    assert detection_limit(split, [task]) == limit
    detections = {1: [found(each.label, 5, 5, keypoints=POSE) for each in objects]}
    assert score(split, detections, [task]).summary[f"{task}_ar"] == 100


def test_detections_past_cocos_limit_do_not_count_on_ordinary_images():
    detections = {1: [*[found(1, 40, 40)] * 100, found(1, 5, 5, score=0.1)]}
    assert score(POSED, detections, ["box"]).summary["box_ar"] == 0


@pytest.mark.parametrize(
    ("own_id", "key"),
    [(7, torch.tensor(7)), (7, torch.tensor([7])), (7, np.int64(7)), (0, 0), ("a/b", "a/b"), (2**70, 2**70)],
)
def test_image_ids_match_however_they_are_held(own_id, key):
    split = split_of({own_id: [thing(1, 5, 5)], "other": []})
    assert score(split, {key: [found(1, 5, 5)]}, ["box"]).summary["box_ap"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("detections", "task", "message"),
    [
        ({2: []}, "box", "image 2, which is not among"),
        ({1: [], torch.tensor(1): []}, "box", "one image twice"),
        ({1: [found(3, 5, 5)]}, "box", "photo_1.jpg has label 3"),
        ({1: [found(1, 5, 5, mask=None)]}, "mask", "photo_1.jpg has no mask"),
    ],
)
def test_detections_that_do_not_fit_are_named(detections, task, message):
    with pytest.raises(InputError, match=message):
        score(POSED, detections, [task])


def test_a_class_or_size_without_objects_is_left_out_of_the_mean():
    scores = score(split_of({1: [thing(2, 5, 5)]}), {1: [found(2, 5, 5), found(1, 30, 30)]}, ["box"])
    assert scores.summary["box_ap"] == scores.summary["box_ap_small"] == pytest.approx(100)
    assert "box_ap_large" not in scores.summary
    np.testing.assert_allclose(scores.class_ap("box"), [np.nan, 100])


@pytest.mark.parametrize("extra", [[], [found(1, 32, 32, side=5, score=1.0)]])
def test_an_object_without_a_mask_neither_helps_nor_harms_mask_ap(extra):
    split = split_of({1: [thing(1, 5, 5), thing(1, 30, 30, segmentation=None)]})
    assert score(split, {1: [found(1, 5, 5), *extra]}, ["mask"]).summary["mask_ap"] == pytest.approx(100)


@pytest.mark.parametrize(("sigmas", "ap"), [((0.5,) * 3, 100), ((0.01,) * 3, 0), (None, 60)])
def test_keypoints_are_scored_with_their_own_sigmas(sigmas, ap):
    # One pixel off at an area of 100, OKS is exp(-1 / (800 sigma^2)): 0.757 at COCO's mean sigma.
    split = split_of({1: POSED.records[0].annotations}, keypoints=KeypointSchema(("a", "b", "c"), None, sigmas))
    detection = found(1, 5, 5, keypoints=POSE + np.array([1, 0, 0]))
    assert score(split, {1: [detection]}, ["keypoint"]).summary["keypoint_ap"] == pytest.approx(ap)
