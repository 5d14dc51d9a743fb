import pytest

from tests.tiny_runs import tiny_config
from tpu_detection.training.schedule import learning_rate


def learning_rates(steps, max_steps=None, **schedule):
    config = tiny_config(train={"epochs": 5, "max_steps": max_steps}, optimizer={"lr": 2}, schedule=schedule)
    return [learning_rate(config, step, steps_per_epoch=10) for step in steps]


def test_warm_up_then_cosine():
    assert learning_rates([0, 4, 9, 10, 30, 50], warmup_steps=10) == pytest.approx([0.2, 1, 2, 2, 1, 0])


def test_a_shortened_run_decays_sooner():
    assert learning_rates([0, 10, 20], max_steps=20, warmup_steps=0) == pytest.approx([2, 1, 0])


def test_drops_after_the_milestone_epochs():
    assert learning_rates([19, 20, 40], warmup_steps=0, decay="step", milestones=[2, 4]) == pytest.approx(
        [2, 0.2, 0.02]
    )
