from tests.evaluation.scenes import found, split_of, thing
from tpu_detection.evaluation.mistakes import find_mistakes


def test_the_threshold_falls_midway_between_right_and_wrong_detections():
    split = split_of({1: [thing(1, 0, 0), thing(1, 20, 0)]})
    detections = [found(1, 40, 40, score=0.2), found(1, 0, 0, score=0.9), found(1, 20, 0, score=0.61)]
    mistakes = find_mistakes(split, {1: detections})
    assert mistakes.threshold == 0.4
    assert (mistakes.precision[0], mistakes.recall[0], mistakes.f1.max()) == (2 / 3, 1, 1)
    assert mistakes.confusion == {(1, 1): 2}


def test_each_kind_of_mistake_is_counted_once():
    objects = [thing(1, 0, 0), thing(1, 20, 0), thing(2, 40, 0), thing(1, 0, 30, side=30, crowd=True)]
    right, twice, wrong_class, in_crowd = found(1, 0, 0), found(1, 1, 0), found(2, 20, 0), found(1, 5, 35)
    (image,) = find_mistakes(split_of({1: objects}), {1: [right, twice, wrong_class, in_crowd]}).images
    assert image.pairs == {(1, 1): 1, (0, 1): 1, (1, 2): 1, (2, 0): 1}
    assert (image.missed, image.false_positives, image.total) == (1, 1, 3)


def test_the_right_class_takes_an_object_before_a_surer_wrong_one():
    detections = [found(2, 0, 0, score=0.99), found(1, 0, 0)]
    assert find_mistakes(split_of({1: [thing(1, 0, 0)]}), {1: detections}).confusion == {(1, 1): 1, (0, 2): 1}


def test_images_are_ordered_by_mistakes_and_then_by_overlap():
    split = split_of({name: [thing(1, 0, 0)] for name in ("exact", "loose", "missed")})
    images = find_mistakes(split, {"exact": [found(1, 0, 0)], "loose": [found(1, 2, 0)]}).images
    assert [image.record.image_id for image in images] == ["missed", "loose", "exact"]


def test_no_threshold_is_suggested_when_nothing_is_right():
    assert find_mistakes(split_of({1: [thing(1, 0, 0)]}), {1: [found(1, 40, 40)]}).threshold is None
