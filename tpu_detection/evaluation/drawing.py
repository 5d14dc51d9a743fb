"""Pictures of labelled or detected objects."""

import colorsys
import logging
import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from tpu_detection.core import rle
from tpu_detection.core.records import Annotation, Box, Detection, KeypointSchema, Rle
from tpu_detection.evaluation.fonts import Font, font_for, plain_font
from tpu_detection.evaluation.placement import Placer

logger = logging.getLogger(__name__)

Colour = tuple[int, int, int]

_MASK_OPACITY = 110
_GOLDEN_RATIO = 0.618034
_LEAST_FONT, _LONGEST_NAME, _LEGEND_ROWS = 10, 40, 12


class Mark(NamedTuple):
    """How to draw one object. With a `note`, it gets a bold outline and the first choice of place for its caption."""

    colour: Colour
    note: str = ""


def draw(
    image: Image.Image,
    objects: Sequence[Annotation | Detection],
    classes: Sequence[str],
    keypoints: KeypointSchema | None = None,
    zoom: int = 1,
    marks: Sequence[Mark] | None = None,
) -> Image.Image:
    """Return a copy of `image` with masks, boxes, keypoints and names. A name with no room near it is left out.

    zoom: enlarges the image, so that on a small one the names stay sharp and hide little.
    marks: one for each object. By default each class has a colour, or where there is only one class, each object.
    """
    picture, by_class = image.convert("RGB"), marks is None and len(classes) > 1
    if marks is None:
        marks = [Mark(colour(each.label - 1 if by_class else i)) for i, each in enumerate(objects)]
    # The first object has the best score, so it goes on top, and gets the first choice of place.
    layers = sorted(zip(objects, marks, strict=True), key=lambda pair: not pair[1].note)
    for each, mark in reversed(layers):
        if shape := each.mask if isinstance(each, Detection) else each.segmentation:
            _tint(picture, rle.from_segmentation(shape, image.height, image.width), mark.colour)
    picture = picture.resize((zoom * image.width, zoom * image.height))
    pen, side = ImageDraw.Draw(picture), max(picture.size)
    roomy = math.sqrt(picture.width * picture.height / max(len(objects), 1)) / 8
    size = max(round(min(side / 45, max(roomy, side / 100))), _LEAST_FONT)
    line = max(round(size / 9), 1)
    boxes: list[Box] = [tuple(zoom * edge for edge in each.box) for each, _ in layers]  # type: ignore[misc]
    for (each, mark), box in zip(reversed(layers), reversed(boxes), strict=True):
        pen.rectangle(box, outline=mark.colour, width=2 * line if mark.note else line)
        if each.keypoints is not None:
            _draw_pose(pen, zoom * each.keypoints, keypoints.skeleton if keypoints else (), mark.colour, line)

    captions, legend = _Captions(pen, Placer(*picture.size, boxes), size, line), {}
    for (each, mark), box in zip(layers, boxes, strict=True):
        name, number = _shown(classes[each.label - 1]), f"#{each.label}"
        is_legible = can_write(classes[each.label - 1])
        has_place = captions.beside(box, _caption(each, name if is_legible else number, mark.note), mark.colour)
        if not is_legible:
            _warn_of_font(each.label, name)
            legend[each.label] = f"{number} {ascii(name)[1:-1]}", mark.colour if by_class else (255, 255, 255)
        elif by_class and not has_place:
            legend[each.label] = name, mark.colour
    for label in sorted(legend, reverse=True)[-_LEGEND_ROWS:]:
        captions.at_an_edge(*legend[label])
    return picture


def can_write(name: str) -> bool:
    """True if some font has the name's letters. If none does, pictures show the label's number instead."""
    return font_for(_shown(name), _LEAST_FONT) is not None


def colour(index: int, hues: tuple[float, float] = (0, 1)) -> Colour:
    """Return a colour that is light enough for black text, and far in hue from those of neighbouring indices."""
    hue = hues[0] + (hues[1] - hues[0]) * ((0.52 + index * _GOLDEN_RATIO) % 1)
    red, green, blue = colorsys.hls_to_rgb(hue, 0.64, 0.95)
    return round(255 * red), round(255 * green), round(255 * blue)


class _Captions:
    def __init__(self, pen: ImageDraw.ImageDraw, placer: Placer, size: int, line: int) -> None:
        self._pen, self._placer, self._size, self._line = pen, placer, size, line

    def beside(self, box: Box, text: str, fill: Colour) -> bool:
        width, height = self._extent(text)
        if (corner := self._placer.beside(box, width, height)) is None:
            return False
        centre = np.array([corner[0] + width / 2, corner[1] + height / 2])
        self._pen.line([*centre.tolist(), *centre.clip(box[:2], box[2:]).tolist()], fill=fill, width=self._line)
        self._write(corner, text, fill)
        return True

    def at_an_edge(self, text: str, fill: Colour) -> None:
        self._write(self._placer.at_an_edge(*self._extent(text)), text, fill)

    def _extent(self, text: str) -> tuple[float, float]:
        _, _, width, height = self._pen.textbbox((0, 0), text, self._font(text))
        return width + 2 * self._line, height + self._line

    def _write(self, corner: tuple[float, float], text: str, fill: Colour) -> None:
        (x, y), (width, height) = corner, self._extent(text)
        self._pen.rectangle((x, y, x + width - 1, y + height - 1), fill=fill)
        self._pen.text((x + self._line, y), text, "black", self._font(text))

    def _font(self, text: str) -> Font:
        return font_for(text, self._size) or plain_font(self._size)


def _shown(name: str) -> str:
    name = " ".join(name.split()) or " "
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME // 2]}...{name[-_LONGEST_NAME // 2 :]}"


def _caption(each: Annotation | Detection, name: str, note: str) -> str:
    text = f"{name} {each.score:.2f}" if isinstance(each, Detection) else f"{name} (crowd)" if each.crowd else name
    return f"{note}: {text}" if note else text


@cache
def _warn_of_font(label: int, name: str) -> None:
    logger.warning(
        "No font here has the letters of %r, so pictures call it #%d. Install one, such as Noto.", name, label
    )


def _tint(picture: Image.Image, mask: Rle, fill: Colour) -> None:
    inside, top, left = rle.crop_of(mask)
    if inside.size:
        picture.paste(fill, (left, top), Image.fromarray(inside * np.uint8(_MASK_OPACITY)))


def _draw_pose(
    pen: ImageDraw.ImageDraw, keypoints: np.ndarray, skeleton: Sequence[tuple[int, int]], fill: Colour, line: int
) -> None:
    # The third number is a visibility or a logit. Either way, above 0 means that the point is there.
    points = {i: (x, y) for i, (x, y, present) in enumerate(keypoints.tolist()) if present > 0}
    for start, end in skeleton:
        if start in points and end in points:
            pen.line([points[start], points[end]], fill=fill, width=line)
    radius = line + 1
    for x, y in points.values():
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill=fill, outline="black")
