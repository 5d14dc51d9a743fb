"""Draw an image's labels and detections with their mistakes marked, as pictures that a page can hold."""

import base64
import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from PIL import Image

from tpu_detection.core.records import Annotation, Detection, Record, Split
from tpu_detection.errors import InputError
from tpu_detection.evaluation.drawing import Mark, can_write, colour, draw
from tpu_detection.evaluation.mistakes import FALSE_POSITIVE, ImageMistakes

_PICTURE_SIDE, _CROWDED_PICTURE_SIDE, _CROWDED = 800, 1400, 30
_MISTAKES = {"missed": (255, 90, 90), "false": (255, 120, 255), "wrong class": (255, 200, 40)}
_PAIR_HUES, _IGNORED = (0.27, 0.68), (190, 190, 190)
"""Matched pairs get hues from green to blue, which no mistake has."""

MISTAKE_COLOURS = {note: "#{:02x}{:02x}{:02x}".format(*fill) for note, fill in _MISTAKES.items()}
"""The CSS colour of each kind of mistake, for a page's legend."""


@dataclass(frozen=True)
class Pictured:
    mistakes: ImageMistakes
    pictures: dict[str, str]
    """The data URLs of the pictures "Truth" and "Prediction". It is empty if the image cannot be read."""
    error: str | None = None
    """Why the image cannot be read."""


def picture_mistakes(
    image: ImageMistakes, split: Split, load_image: Callable[[Record], Image.Image], *, missed_too: bool = False
) -> Pictured:
    """Draw one picture of the image's labels and one of its detections.

    missed_too: outline the missed objects among the detections, and mark no mistake among the labels.
    """
    try:
        pixels = load_image(image.record)
    except InputError as error:
        # A file that has gone since it was scored must not cost the whole page.
        path = image.record.path
        return Pictured(image, {}, str(error).replace(str(path), path.name))
    side = _CROWDED_PICTURE_SIDE if len(image.record.annotations) > _CROWDED else _PICTURE_SIDE
    zoom = max(side // max(pixels.size), 1)
    truth, found = _marks(image)
    objects, shown = image.record.annotations, list[Annotation | Detection](image.detections)
    if missed_too:
        missed = [place for place, mark in enumerate(truth) if mark.note == "missed"]
        shown += [replace(objects[place], segmentation=None, keypoints=None) for place in missed]
        found += [truth[place] for place in missed]
        truth = [Mark(colour(place, _PAIR_HUES)) if mark.note else mark for place, mark in enumerate(truth)]
    sides: dict[str, tuple[Sequence, list[Mark]]] = {"Truth": (objects, truth), "Prediction": (shown, found)}
    pictures = {
        name: data_url(draw(pixels, objects, split.classes, split.keypoints, zoom, marks), side)
        for name, (objects, marks) in sides.items()
    }
    return Pictured(image, pictures)


def numbered_classes(images: Iterable[ImageMistakes], classes: Sequence[str]) -> dict[int, str]:
    """Return the names, by label, of the classes that these pictures show as numbers because no font has them."""
    pictured = {label for image in images for pair in image.pairs for label in pair}
    return {label: name for label, name in enumerate(classes, 1) if label in pictured and not can_write(name)}


def data_url(picture: Image.Image, side: int) -> str:
    """Shrink the picture in place to at most `side` pixels, and encode it as a JPEG."""
    picture.thumbnail((side, side))
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()


def _marks(image: ImageMistakes) -> tuple[list[Mark], list[Mark]]:
    """Return the marks for the objects and those for the detections. A matched pair shares one mark."""
    missed, false, wrong = (Mark(fill, note) for note, fill in _MISTAKES.items())
    objects = image.record.annotations
    truth = [Mark(_IGNORED) if each.crowd else missed for each in objects]
    found = []
    for each, place in zip(image.detections, image.partners, strict=True):
        if place >= 0:
            truth[place] = Mark(colour(place, _PAIR_HUES)) if objects[place].label == each.label else wrong
        found.append(truth[place] if place >= 0 else false if place == FALSE_POSITIVE else Mark(_IGNORED))
    return truth, found
