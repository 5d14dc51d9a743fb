"""Put the scores of all classes on one scale: the share of such detections that have a label.

A rare class may never score above 0.3 and still be right, while another is often wrong at 0.9.
"""

import numpy as np

_SCORE_MARGIN = 1e-4
_PULL = 1.0
"""How firmly a fit stays at its starting point. It decides only where there are few detections."""
_LEAST_SLOPE = 0.5
"""A higher score must count for more, even if the best detections are the ones that lack labels."""
_MOST_ROUNDS, _TOLERANCE = 100, 1e-4


class Calibration:
    """This is Platt scaling, first for all classes together, and from there for each class.

    labels, scores, has_label: one entry for each detection.
    labelled_classes: the labels that occur in the data. Any other class keeps the fit of all classes.
    """

    def __init__(
        self, labels: np.ndarray, scores: np.ndarray, has_label: np.ndarray, labelled_classes: np.ndarray, count: int
    ) -> None:
        inputs, known = _inputs(scores), np.isin(labels, labelled_classes)
        shared = _fit(inputs[known], has_label[known], start=np.array([1.0, 0.0]))
        self._weights = np.tile(shared, (count + 1, 1))
        for rows in groups(labels):
            if known[rows[0]]:
                self._weights[labels[rows[0]]] = _fit(inputs[rows], has_label[rows], start=shared)

    def __call__(self, labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return how often a detection of each label and score has a label. A score of 0 gives 0."""
        return np.where(scores > 0, _sigmoid((_inputs(scores) * self._weights[labels]).sum(axis=1)), 0)


def groups(keys: np.ndarray) -> list[np.ndarray]:
    """Return the indices of the entries that have each distinct key."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []


def _inputs(scores: np.ndarray) -> np.ndarray:
    scores = scores.clip(_SCORE_MARGIN, 1 - _SCORE_MARGIN)
    return np.stack([np.log(scores / (1 - scores)), np.ones_like(scores)], axis=1)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits.clip(-15, 15)))


def _fit(inputs: np.ndarray, targets: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Fit a logistic regression by Newton's method. Its steps are limited, since a full one can overshoot."""
    weights = start
    for _ in range(_MOST_ROUNDS):
        predicted = _sigmoid(inputs @ weights)
        gradient = inputs.T @ (predicted - targets) + _PULL * (weights - start)
        curvature = (inputs.T * (predicted * (1 - predicted))) @ inputs + _PULL * np.eye(2)
        step = np.linalg.solve(curvature, gradient)
        if weights[0] - step[0] < _LEAST_SLOPE:
            step[0] = weights[0] - _LEAST_SLOPE
            step[1] = (gradient[1] - curvature[1, 0] * step[0]) / curvature[1, 1]
        change = np.abs(inputs @ step).max(initial=0)
        weights = weights - step / max(change / 2, 1)
        if change < _TOLERANCE:
            break
    return weights
