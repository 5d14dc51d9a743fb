import pytest

from tests.training.planning.test_derive import chosen, data
from tpu_detection.config import AugmentConfig
from tpu_detection.data.augmentation.step_sizes import step_canvases

BOXES = data(task="box")


def planned(name, steps=100_000, flags=None, **arguments):
    length = {"train.batch_size": 128, "train.epochs": steps}
    return chosen(BOXES, None, {"model.name": name, **length, **(flags or {})}, **arguments)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("detr", "flips, scale 0.6-1, crops"),
        ("d_fine", "flips, zoom-out, crops, colour, several sizes; plain for the last 8 epochs"),
        ("rf_detr", "flips, crops, several sizes"),
    ],
)
def test_each_detr_gets_its_authors_augmentation(name, words):
    assert planned(name, steps=80).augment.in_words() == words


@pytest.mark.parametrize(
    ("name", "steps", "sides"),
    [
        ("d_fine", 10_000, []),
        ("d_fine", 25_000, [480, 640, 800]),
        ("rf_detr", 100_000, [280, 448, 560, 672, 840]),
    ],
)
def test_a_tpu_gets_the_sizes_that_the_run_pays_for(name, steps, sides):
    config = planned(name, steps, device="tpu")
    assert step_canvases(config) == [(side, side) for side in sides]
    assert len(config.data.canvases) == 1
    assert chosen(BOXES, config).augment == config.augment


def test_flags_a_complete_config_and_a_begun_run_keep_their_augmentation():
    assert planned("rf_detr", flags={"augment.size_factors": []}).augment == AugmentConfig(random_crop=0.5)
    for name in ("detr", "d_fine"):
        earlier = chosen(BOXES, {"model": {"name": name}})
        assert earlier.augment == planned(name, earlier=earlier).augment == AugmentConfig()
