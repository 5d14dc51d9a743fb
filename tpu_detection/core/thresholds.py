"""The score thresholds that suit a model, as measured on labelled images."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    """A detection is kept if its score is above the threshold of its class."""

    overall: float
    classes: dict[str, float]
    """Each class's own threshold, by its name. A class that is not listed takes `overall`."""

    def of(self, name: str) -> float:
        return self.classes.get(name, self.overall)
