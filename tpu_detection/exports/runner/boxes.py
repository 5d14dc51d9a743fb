"""Box geometry. Boxes are rows of x1, y1, x2, y2."""

from typing import Any

import numpy as np

from .stages import Quantized


def decode(deltas: np.ndarray, references: np.ndarray, settings: dict[str, Any], size: tuple[int, int]) -> np.ndarray:
    """Apply the deltas, and clip to an image of that height and width."""
    deltas = deltas / np.array(settings["weights"], np.float32)
    sides = references[:, 2:] - references[:, :2]
    centre = deltas[:, :2] * sides + (references[:, :2] + 0.5 * sides)
    half = np.exp(np.minimum(deltas[:, 2:], settings["max_growth"])) * sides * 0.5
    return np.concatenate([centre - half, centre + half], 1).clip(0, np.array(size[::-1] * 2, np.float32))


def suppress(boxes: np.ndarray, scores: np.ndarray, groups: np.ndarray, settings: dict[str, Any]) -> np.ndarray:
    """Drop tiny boxes, run greedy NMS within each group, and return the indices of the survivors, best first."""
    (order,) = np.nonzero((boxes[:, 2:] - boxes[:, :2]).min(1, initial=np.inf) >= settings["least_side"])
    order = order[np.argsort(-scores[order], kind="stable")]
    (x1, y1, x2, y2), groups = np.ascontiguousarray(boxes[order].T), groups[order]
    areas, alive = (x2 - x1) * (y2 - y1), np.ones(len(order), bool)
    kept: list[int] = []
    while len(kept) < settings["limit"] and alive.any():
        best = int(alive.argmax())
        kept.append(best)
        width = np.maximum(np.minimum(x2, x2[best]) - np.maximum(x1, x1[best]), 0)
        shared = width * np.maximum(np.minimum(y2, y2[best]) - np.maximum(y1, y1[best]), 0)
        alive &= (shared <= settings["nms_threshold"] * (areas + areas[best] - shared)) | (groups != groups[best])
        alive[best] = False
    return order[kept]


def propose(
    logits: list[Quantized],
    deltas: list[Quantized],
    settings: dict[str, Any],
    canvas: tuple[int, int],
    size: tuple[int, int],
) -> np.ndarray:
    """Return the proposals, given each level's logits [1, h, w, A] and deltas [1, h, w, 4 * A]."""
    boxes, scores, levels = [], [], []
    for level, (own_logits, own_deltas) in enumerate(zip(logits, deltas, strict=True)):
        _, height, width, shapes = own_logits.values.shape
        # A stable sort of 8 bits is a radix sort.
        best = np.argsort(own_logits.values, axis=None, kind="stable")[::-1][: settings["candidates"]]
        row, column, shape = np.unravel_index(best, (height, width, shapes))
        corners = np.stack([column * (canvas[1] // width), row * (canvas[0] // height)] * 2, 1)
        anchors = (np.array(settings["anchors"][level])[shape] + corners).astype(np.float32)
        own = own_deltas._replace(values=own_deltas.values.reshape(-1, 4)).real(best)
        boxes.append(decode(own, anchors, settings, size))
        scores.append(sigmoid(own_logits.real((0, row, column, shape))))
        levels.append(np.full(len(best), level))
    all_boxes, all_scores, groups = map(np.concatenate, (boxes, scores, levels))
    likely = all_scores >= settings["score_threshold"]
    return all_boxes[likely][suppress(all_boxes[likely], all_scores[likely], groups[likely], settings)]


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-np.maximum(logits, -80)))
