"""One split's likely label errors, with the pictures that a report shows of them."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from tpu_detection.core.records import Box, Record, Split
from tpu_detection.errors import InputError
from tpu_detection.evaluation.drawing import Colour
from tpu_detection.evaluation.label_errors.ranking import Kind, Suspect, rank_label_errors
from tpu_detection.evaluation.label_errors.touching import boxes_of
from tpu_detection.evaluation.outcome import Outcome
from tpu_detection.evaluation.pictures import data_url

DEFAULT_PICTURES = 500
_SIDE, _CONTEXT, _LEAST_VIEW = 200, 2, 48
"""A picture's side, how many times larger than the object its view is, and the least pixels of the image in it."""
_LABEL, _DETECTION, _OTHER_LABELS = (255, 200, 40), (255, 60, 255), (255, 255, 255)
BOX_COLOURS = {
    name: "#{:02x}{:02x}{:02x}".format(*fill)
    for name, fill in {"the label in doubt": _LABEL, "the detection": _DETECTION, "other labels": _OTHER_LABELS}.items()
}


@dataclass(frozen=True)
class LabelReview:
    name: str
    """The split's name, such as `train`. It is empty for the images that `evaluate` chooses by default."""
    split: Split
    """The images that were checked."""
    suspects: Sequence[Suspect]
    pictures: Sequence[str | None]
    """A data URL for each of the first suspects, or None if its image cannot be read."""
    unchecked: int = 0
    """The number of the split's other images."""

    @property
    def kinds(self) -> list[tuple[Kind, int]]:
        return Counter(each.kind for each in self.suspects).most_common()

    def image_name(self, record: Record) -> str:
        """Return the path below the images' common folder, which tells them apart and shows no private folders."""
        return Path(os.path.abspath(record.path)).relative_to(self._folder).as_posix()

    @cached_property
    def _folder(self) -> str:
        return os.path.commonpath(list({os.path.abspath(record.path.parent) for record in self.split.records}))


def review_labels(name: str, outcome: Outcome, pictures: int = DEFAULT_PICTURES, unchecked: int = 0) -> LabelReview:
    """Rank the outcome's likely label errors, and draw as many of the first as `pictures` says."""
    suspects = rank_label_errors(outcome.truth, outcome.detections)
    return LabelReview(name, outcome.truth, suspects, _pictures(suspects[:pictures], outcome.load_image), unchecked)


def _pictures(suspects: Sequence[Suspect], load_image: Callable[[Record], Image.Image]) -> list[str | None]:
    """Draw the suspects image by image, so that each image is decoded once and only one is in memory."""
    by_image = defaultdict(list)
    for rank, suspect in enumerate(suspects):
        by_image[suspect.record.image_id].append(rank)
    urls: list[str | None] = [None] * len(suspects)
    for ranks in by_image.values():
        try:
            image = load_image(suspects[ranks[0]].record)
        except InputError:  # A results file is scored without the images.
            continue
        for rank in ranks:
            urls[rank] = data_url(close_up(suspects[rank], image), _SIDE)
    return urls


def close_up(suspect: Suspect, image: Image.Image) -> Image.Image:
    """Draw the suspect's boxes, and the labels around them, on that part of its image."""
    record = suspect.record
    marked = [
        (each.box, fill) for each, fill in ((suspect.detection, _DETECTION), (suspect.annotation, _LABEL)) if each
    ]
    corners, whole = np.array([box for box, _ in marked]).reshape(-1, 2), np.array([record.width, record.height])
    low, high = corners.min(axis=0), corners.max(axis=0)
    view = np.minimum(max(_CONTEXT * (high - low).max(), _LEAST_VIEW), whole)
    origin, zoom = ((low + high - view) / 2).clip(0, whole - view), _SIDE / view.max()
    # The file may have another size than the labels of a results file say.
    region = (np.array([origin, origin + view]) / whole).clip(0, 1) * image.size
    width, height = np.maximum(view * zoom, 1).round().astype(int).tolist()
    picture = image.resize((width, height), box=tuple(region.ravel().tolist()), reducing_gap=3)
    pen = ImageDraw.Draw(picture)

    def outline(box: Box, fill: Colour, line: int) -> None:
        pen.rectangle(((np.reshape(box, (2, 2)) - origin) * zoom).ravel().tolist(), outline=fill, width=line)

    boxes = boxes_of(record.annotations)
    for box in boxes[((boxes[:, 2:] > origin) & (boxes[:, :2] < origin + view)).all(axis=1)]:
        outline(box, _OTHER_LABELS, 1)
    for box, fill in marked:
        outline(box, fill, 3)
    return picture
