"""Stored runs hold these digests, and resume only if every later release computes the same."""

from pathlib import Path

import numpy as np

from tpu_detection.core.records import Annotation, KeypointSchema, Record, Split
from tpu_detection.data.training_data import TrainingData
from tpu_detection.training.planning.request import Request


def test_the_digests_of_requests():
    complete = {"model": {"name": "fcos", "backbone": "resnet18"}, "train": {"epochs": 12}}
    requests = Request.of(None, {}, None), Request.of(complete, {"optimizer.lr": 0.1, "data.canvases": None}, None)
    assert [each.digest[:16] for each in requests] == ["1516f73ffed5905a", "33858ae81408aa30"]


def test_the_digests_of_data():
    found = Annotation(1, (1, 2, 30, 40), 99, keypoints=np.ones((2, 3), np.float32))
    schema = KeypointSchema(("é", "b"), skeleton=((0, 1),))
    splits = [Split((Record(1, Path(name), 50, 60, (found,)),), ("猫",), (1,), schema) for name in ("ä.jpg", "b.jpg")]
    data = TrainingData("keypoint", *splits, read=None)
    assert (data.digest[:16], data.content_digest[:16]) == ("b0516e439be963d5", "41d14352d584eaed")
