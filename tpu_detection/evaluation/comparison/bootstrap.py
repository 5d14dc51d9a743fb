"""Recompute COCO's AP on resamples of the images, and put an interval round a difference between two models.

Matching never looks beyond one image, so it is done once. A resample then only changes how often each image counts.
"""

from collections.abc import Collection, Iterable, Mapping
from statistics import harmonic_mean

import numpy as np
from scipy import sparse, special

from tpu_detection.evaluation.comparison.matches import Matches
from tpu_detection.evaluation.crowded import RIGHT, WRONG

CONFIDENCE = 0.95
RESAMPLES = 1000
LEAST_IMAGES = 10
"""With objects in fewer images than this, resampling them says too little for an interval."""
_RECALLS = np.linspace(0, 1, 101)
_OVERLAPS = 10
_CELLS_AT_ONCE = 500_000


def draw_counts(images: int, resamples: int = RESAMPLES, seed: int = 0) -> np.ndarray:
    """Return how often each image is drawn, as [images, 1 + resamples]. The first column has each image once."""
    drawn = np.random.default_rng(seed).multinomial(images, np.full(images, 1 / images), resamples)
    return np.column_stack([np.ones(images), drawn.T]).astype(np.float32, order="C")


def resampled_ap(matches: Mapping[int, Matches], classes: int, counts: np.ndarray) -> np.ndarray:
    """Return the AP from 0 to 100, as [IoU thresholds, classes, resamples]. It is NaN where a class has no objects.

    matches: by label, with images numbered from 0. counts: how often each image counts, as [images, resamples].
    """
    ap = np.full((_OVERLAPS, classes, counts.shape[1]), np.nan)
    for label, own in matches.items():
        ap[:, label - 1] = 100 * _class_ap(own, counts)
    return ap


def mean_over_classes(ap: np.ndarray) -> np.ndarray:
    """Average [classes, resamples] as COCO does, over the classes that each resample has."""
    present = np.count_nonzero(~np.isnan(ap), axis=0)
    return np.nansum(ap, axis=0) / np.where(present, present, np.nan)


def interval(differences: np.ndarray, images_by_class: Iterable[Collection[int]]) -> tuple[float, float] | None:
    """Return the interval of a difference, given its value in each resample, or None if there are too few images.

    images_by_class: the images that have objects, for each class that the difference is about.

    Plain percentiles are too narrow for a small sample, so they move outwards by as much as Student's t exceeds the
    normal distribution. Rare classes move a mean AP most, so the sample's size is the harmonic mean over the classes.
    """
    samples = [each for each in images_by_class if each]
    if len(set().union(*samples)) < LEAST_IMAGES:
        return None
    images = max(harmonic_mean(map(len, samples)), LEAST_IMAGES)
    tail = special.ndtr(np.sqrt(images / (images - 1)) * special.stdtrit(images - 1, (1 - CONFIDENCE) / 2))
    low, high = np.nanquantile(differences, [tail, 1 - tail]).tolist()
    return low, high


def _class_ap(matches: Matches, counts: np.ndarray) -> np.ndarray:
    """Return one class's AP from 0 to 1, as [IoU thresholds, resamples]."""
    objects = counts[matches.objects].sum(axis=0, dtype=float)
    ranks, copies = _with_copies_of_ties(matches, int(counts.max()))
    # Detections of the same image and copy count equally often, and so share a row of weights.
    kinds, rows = np.unique(copies * len(counts) + matches.images[ranks], return_inverse=True)
    copy, image = np.divmod(kinds, len(counts))
    weights = counts[image]
    weights[copy > 0] = weights[copy > 0] >= copy[copy > 0, None]
    ap = [_curve_area(outcomes[ranks], rows, weights, np.maximum(objects, 1)) for outcomes in matches.outcomes]
    return np.where(objects > 0, ap, np.nan)


def _with_copies_of_ties(matches: Matches, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the detections' ranks in the order of any resample, and the copy of its image that each stands for.

    Copy 0 stands for all, since a detection's copies follow one another. But if a and b tie within an image, COCO
    ranks a b a b, and not a a b b. Such detections are listed for each of the copies 1 to `most`.
    """
    is_new = (np.diff(matches.scores, prepend=np.inf) != 0) | (np.diff(matches.images, prepend=-1) != 0)
    ties = is_new.cumsum()
    is_tied = np.bincount(ties)[ties] > 1
    ranks = np.repeat(np.arange(len(ties)), np.where(is_tied, most, 1))
    copies = np.arange(len(ranks)) - np.searchsorted(ranks, ranks) + is_tied[ranks]
    order = np.lexsort((ranks, copies, ties[ranks]))
    return ranks[order], copies[order]


def _curve_area(outcomes: np.ndarray, rows: np.ndarray, weights: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Return the mean precision at COCO's 101 recalls for each resample. Detection i counts weights[rows[i]] times."""
    is_right = outcomes == RIGHT
    hits, area = rows[is_right], np.zeros(weights.shape[1])
    if not len(hits):
        return area
    # Precision peaks only at right detections, so the wrong ones between two of them are summed at once.
    next_hit = is_right.cumsum()
    is_wrong = (outcomes == WRONG) & (next_hit < len(hits))
    entries = np.ones(is_wrong.sum(), weights.dtype), (next_hit[is_wrong], rows[is_wrong])
    wrong_before = sparse.csr_array(entries, shape=(len(hits), len(weights)))
    step = max(_CELLS_AT_ONCE // len(hits), 1)
    for part in (slice(start, start + step) for start in range(0, len(area), step)):
        right = weights[hits, part].cumsum(axis=0, dtype=float)
        precision = right / np.maximum(right + (wrong_before @ weights[:, part]).cumsum(axis=0, dtype=float), 1)
        best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
        recalls_reached = np.searchsorted(_RECALLS, (right / objects[part]).T, side="right").T
        area[part] = (best_from_here * np.diff(recalls_reached, axis=0, prepend=0)).sum(axis=0)
    return area / len(_RECALLS)
