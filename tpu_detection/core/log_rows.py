"""The two kinds of row in a run's log. Each is stored as a flat JSON object, to which the trainer adds a `time`."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class TrainingRow(NamedTuple):
    """The means over a few training steps, of which `step` is the last."""

    step: int
    lr: float
    loss: float
    losses: Mapping[str, float]
    """The terms of `loss`, under the model's own names."""
    gradient_norm: float
    images_per_second: float
    waiting_share: float

    def to_dict(self) -> dict[str, Any]:
        losses = {f"loss_{name}" if name in _RESERVED else name: value for name, value in self.losses.items()}
        return {key: getattr(self, key) for key in _NUMBERS} | losses


class EvaluationRow(NamedTuple):
    step: int
    scores: Mapping[str, float]

    def to_dict(self) -> dict[str, Any]:
        return {"step": self.step, **self.scores}


LogRow = TrainingRow | EvaluationRow
_NUMBERS = [name for name in TrainingRow._fields if name != "losses"]
_RESERVED = {*_NUMBERS, "time"}


def parse_row(stored: Mapping[str, Any]) -> LogRow:
    others = {key: value for key, value in stored.items() if key not in _RESERVED}
    if "lr" in stored:
        return TrainingRow(losses=others, **{key: stored[key] for key in _NUMBERS})
    return EvaluationRow(stored["step"], others)
