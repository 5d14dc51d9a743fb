import pytest

from tests.tiny_runs import tiny_config
from tpu_detection.training.schedule import learning_rate


@pytest.mark.parametrize(
    ("schedule", "max_steps", "expected"),
    [
        ({"warmup_steps": 10}, None, {0: 0.2, 4: 1, 9: 2, 10: 2, 30: 1, 50: 0}),
        ({"warmup_steps": 0}, 20, {0: 2, 10: 1, 20: 0}),
        ({"warmup_steps": 0, "decay": "step", "milestones": [2, 4]}, None, {19: 2, 20: 0.2, 40: 0.02}),
    ],
    ids=["warm-up then cosine", "a shortened run decays sooner", "drops after the milestone epochs"],
)
def test_the_learning_rate_at_each_step(schedule, max_steps, expected):
    config = tiny_config(train={"epochs": 5, "max_steps": max_steps}, optimizer={"lr": 2}, schedule=schedule)
    assert {step: learning_rate(config, step, steps_per_epoch=10) for step in expected} == pytest.approx(expected)
