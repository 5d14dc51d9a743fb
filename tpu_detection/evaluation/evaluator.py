"""faster-coco-eval's evaluator, without its Python loop over pairs of keypoint sets."""

from collections.abc import Sequence

import numpy as np
from faster_coco_eval import COCOeval_faster


class Evaluator(COCOeval_faster):
    def computeOks(self, image_id: int, label: int) -> np.ndarray:
        truths, found = (
            [each for each in coco.imgToAnns[image_id] if each["category_id"] == label]
            for coco in (self.cocoGt, self.cocoDt)
        )
        found = sorted(found, key=lambda each: -each["score"])[: self.params.maxDets[-1]]
        return keypoint_similarity(found, truths, self.params.kpt_oks_sigmas)


def keypoint_similarity(found: Sequence[dict], truths: Sequence[dict], sigmas: np.ndarray) -> np.ndarray:
    """Return the object keypoint similarity (OKS) of all pairs at once, as [detections, objects]."""
    if not truths or not found:
        return np.zeros((len(found), len(truths)))
    true_points = np.array([each["keypoints"] for each in truths]).reshape(len(truths), -1, 3)
    points = np.array([each["keypoints"] for each in found]).reshape(len(found), 1, -1, 3)[..., :2]
    offsets, counted = points - true_points[..., :2], true_points[..., 2] > 0
    for index in np.flatnonzero(~counted.any(axis=1)).tolist():
        # With no keypoint labelled, COCO measures to the box, grown by its own size on every side.
        corner, size = np.reshape(truths[index]["bbox"], (2, 2))
        offsets[:, index] = points[:, 0] - points[:, 0].clip(corner - size, corner + 2 * size)
        counted[index] = True
    areas = np.array([[each["area"] + np.spacing(1)] for each in truths])
    squared = offsets[..., 0] ** 2 + offsets[..., 1] ** 2
    similarity = np.exp(squared / (-8 * sigmas**2 * areas))
    return (similarity * counted).sum(axis=-1) / counted.sum(axis=-1)
