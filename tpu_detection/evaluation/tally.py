"""Count the right and wrong detections above any score threshold, and choose thresholds from those counts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

THRESHOLDS = np.arange(1, 100) / 100
_FINE_THRESHOLDS = np.arange(10_000) / 10_000
"""A high precision often needs a threshold above 0.99."""


@dataclass(frozen=True)
class Tally:
    """The scores of the right and of the wrong detections of one class, or of several. Both are in rising order."""

    right: np.ndarray
    wrong: np.ndarray
    objects: int

    @classmethod
    def pooled(cls, tallies: Sequence["Tally"]) -> "Tally":
        def joined(parts: Iterable[np.ndarray]) -> np.ndarray:
            return np.sort(np.concatenate(list(parts)))

        objects = sum(each.objects for each in tallies)
        return cls(joined(each.right for each in tallies), joined(each.wrong for each in tallies), objects)

    def above(self, threshold: float) -> "Tally":
        return Tally(self.right[self.right > threshold], self.wrong[self.wrong > threshold], self.objects)

    def curves(self, thresholds: np.ndarray = THRESHOLDS) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the precision, recall and F1 at each threshold. The precision is NaN where nothing is kept."""
        right, wrong = (len(each) - np.searchsorted(each, thresholds, "right") for each in (self.right, self.wrong))
        kept = right + wrong
        f1 = 2 * right / np.maximum(kept + self.objects, 1)
        return right / np.where(kept > 0, kept, np.nan), right / max(self.objects, 1), f1

    def figures(self) -> dict[str, Any]:
        """Describe all the detections that are tallied. A ratio without a denominator is None."""
        right, kept = len(self.right), len(self.right) + len(self.wrong)
        return {
            "objects": self.objects,
            "detections": kept,
            "precision": right / kept if kept else None,
            "recall": right / self.objects if self.objects else None,
            "f1": 2 * right / (kept + self.objects) if self.objects else None,
        }

    def best_f1(self, floor: float = 0) -> float | None:
        """Return the threshold from `floor` upwards with the best F1, or None if none keeps a right detection."""
        allowed = THRESHOLDS[np.searchsorted(THRESHOLDS, floor) :]
        if not (f1 := self.curves(allowed)[2]).any():
            return None
        best = np.flatnonzero(f1 == f1.max())
        # The middle of the widest plateau is the choice least likely to tip on new images.
        plateau = max(np.split(best, np.flatnonzero(np.diff(best) > 1) + 1), key=len)
        return float(allowed[plateau[len(plateau) // 2]])

    def lowest_reaching(self, precision: float, floor: float = 0) -> tuple[float | None, float]:
        """Return the lowest threshold from `floor` upwards with that precision, if any, and the highest precision."""
        allowed = _FINE_THRESHOLDS[np.searchsorted(_FINE_THRESHOLDS, floor) :]
        curve = np.nan_to_num(self.curves(allowed)[0])
        reaching = allowed[curve >= precision]
        return float(reaching[0]) if len(reaching) else None, float(curve.max(initial=0))
