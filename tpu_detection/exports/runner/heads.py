"""Turn the mask and keypoint heads' small maps into pixels and points."""

import numpy as np

from .sampling import resize


def interleave(corners: np.ndarray, side: int) -> np.ndarray:
    """Spread the 2x2 outputs that a head packs into each cell over a map [2 * side, 2 * side, K]."""
    return corners.reshape(side, side, 2, 2, -1).transpose(0, 2, 1, 3, 4).reshape(2 * side, 2 * side, -1)


def locate_keypoints(heatmaps: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Find the peak of each heatmap [h, w, K], stretched over the box. Return [K, 3] of x, y and score."""
    sides = np.maximum(box[2:] - box[:2], 1)
    width, height = np.ceil(sides).astype(int)
    scores = resize(heatmaps, (height, width), cubic=True).reshape(height * width, -1)
    cells = np.stack(np.divmod(scores.argmax(0), width)[::-1], 1)
    return np.column_stack([(cells + 0.5) * sides / (width, height) + box[:2], scores.max(0)])


def paste_mask(mask: np.ndarray, box: tuple[float, ...], height: int, width: int) -> np.ndarray:
    """Paste a detection's mask into a [height, width] bool image, which is True where torchvision's is above 0.5."""
    low, high = np.array(box[:2]), np.array(box[2:])
    reach = (high - low) / 2 * (len(mask) + 2) / len(mask)
    (x1, y1), (x2, y2) = ((low + high) / 2 - reach).astype(int), ((low + high) / 2 + reach).astype(int)
    inside = resize(np.pad(mask, 1), (y2 - y1 + 1, x2 - x1 + 1)) > 0.5
    pixels = np.zeros((height, width), bool)
    left, top = max(x1, 0), max(y1, 0)
    pixels[top : y2 + 1, left : x2 + 1] = inside[top - y1 : height - y1, left - x1 : width - x1]
    return pixels
