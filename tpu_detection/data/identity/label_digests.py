"""Digests of labels, by which a rerun tells whether its data has changed."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from tpu_detection.core.records import Record, Split


def digest_of_arrays(arrays: Iterable[object]) -> bytes:
    digest = hashlib.sha256()
    for each in arrays:
        array = np.ascontiguousarray(each)
        digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.digest()


def digest_of_labels(split: Split, *, masks: bool, keypoints: bool) -> bytes:
    """Return a digest of what a model with those heads reads besides boxes and classes."""
    text = "None"
    if keypoints and (schema := split.keypoints):  # Runs store the digest of exactly this text.
        fields = (f"{name}={getattr(schema, name)!a}" for name in ("names", "flip_order", "sigmas", "skeleton"))
        text = f"KeypointSchema({', '.join(fields)})"
    digest = hashlib.sha256(text.encode())
    for each in (each for record in split.records for each in record.annotations):
        digest.update(np.array([each.crowd, each.area], np.float32).tobytes())
        if masks and isinstance(each.segmentation, dict):
            digest.update(ascii(each.segmentation["counts"]).encode())
        elif masks and isinstance(each.segmentation, list):
            digest.update(digest_of_arrays(each.segmentation))
        if keypoints and each.keypoints is not None:
            digest.update(digest_of_arrays([each.keypoints]))
    return digest.digest()


def fingerprint(record: Record, split: Split, task: str) -> str:
    """Return one image's height, width and a short digest of the labels that the task reads."""
    own = replace(split, records=(record,))
    rows = ascii([(split.classes[each.label - 1], *each.box) for each in record.annotations]).encode()
    digest = hashlib.sha256(rows + digest_of_labels(own, masks=task == "mask", keypoints=task == "keypoint"))
    return f"{record.height} {record.width} {digest.hexdigest()[:8]}"
