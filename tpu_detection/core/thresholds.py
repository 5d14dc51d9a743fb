"""The score thresholds that suit a model, as measured on labelled images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real

from tpu_detection.errors import InputError

DEFAULT_THRESHOLD = 0.5


@dataclass(frozen=True)
class Thresholds:
    """A detection is kept if its score is above the threshold of its class."""

    overall: float
    classes: dict[str, float] = field(default_factory=dict)
    """Each class's own threshold, by its name. A class that is not listed takes `overall`."""

    def __post_init__(self) -> None:
        for value in (self.overall, *self.classes.values()):
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
                raise InputError(f"The score threshold is {value!r:.60}. Give a number from 0 to 1, such as 0.5.")

    def of(self, name: str) -> float:
        return self.classes.get(name, self.overall)

    def of_each(self, names: Sequence[str]) -> list[float]:
        return [float(self.of(name)) for name in names]
