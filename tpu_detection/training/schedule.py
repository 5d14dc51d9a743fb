"""The learning rate at each step."""

import math

from tpu_detection.config import Config

_STEP_DECAY = 0.1


def total_steps(config: Config, steps_per_epoch: int) -> int:
    steps = config.train.epochs * steps_per_epoch
    return min(steps, config.train.max_steps or steps)


def learning_rate(config: Config, step: int, steps_per_epoch: int) -> float:
    """Return the learning rate at `step`, counted from 0."""
    schedule = config.schedule
    if schedule.decay == "step":
        factor = _STEP_DECAY ** sum(step >= epoch * steps_per_epoch for epoch in schedule.milestones)
    else:
        decaying = max(total_steps(config, steps_per_epoch) - schedule.warmup_steps, 1)
        factor = (1 + math.cos(math.pi * max(step - schedule.warmup_steps, 0) / decaying)) / 2
    return config.optimizer.lr * factor * min((step + 1) / max(schedule.warmup_steps, 1), 1)
