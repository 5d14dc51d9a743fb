"""Pictures of labelled or detected objects."""

import colorsys
from collections.abc import Sequence
from functools import cache

import numpy as np
from faster_coco_eval import mask as coco_mask
from PIL import Image, ImageDraw, ImageFont

from tpu_detection.core import rle
from tpu_detection.core.records import Annotation, Detection, KeypointSchema, Rle

Colour = tuple[int, int, int]

_MASK_OPACITY = 110
_GOLDEN_RATIO = 0.618034


def draw(
    image: Image.Image,
    objects: Sequence[Annotation | Detection],
    classes: Sequence[str],
    keypoints: KeypointSchema | None = None,
    zoom: int = 1,
) -> Image.Image:
    """A copy of `image` with masks, boxes, keypoints and names.

    Each class has a colour. Where there is only one class, each object has.
    zoom: enlarges the image, so that on a small one the names stay sharp and hide little.
    """
    picture = image.convert("RGB")
    colours = [_colour(each.label - 1 if len(classes) > 1 else i) for i, each in enumerate(objects)]
    # The first object has the best score, so it goes on top.
    layers = list(zip(objects, colours, strict=True))[::-1]
    for each, colour in layers:
        shape = each.mask if isinstance(each, Detection) else each.segmentation
        if shape:
            _tint(picture, rle.from_segmentation(shape, image.height, image.width), colour)
    picture = picture.resize((zoom * image.width, zoom * image.height))
    pen = ImageDraw.Draw(picture)
    line = max(round(max(picture.size) / 400), 1)
    for each, colour in layers:
        pen.rectangle([zoom * edge for edge in each.box], outline=colour, width=line)
        if each.keypoints is not None:
            _draw_pose(pen, zoom * each.keypoints, keypoints.skeleton if keypoints else (), colour, line)
    font = _font(max(round(max(picture.size) / 45), 10))
    for each, colour in layers:
        text = _caption(each, classes)
        _, _, width, height = pen.textbbox((0, 0), text, font=font)
        width, height = width + 2 * line, height + line
        x, y = max(min(zoom * each.box[0], picture.width - width), 0), max(zoom * each.box[1] - height, 0)
        pen.rectangle((x, y, x + width, y + height - 1), fill=colour)
        pen.text((x + line, y), text, fill="black", font=font)
    return picture


def _caption(each: Annotation | Detection, classes: Sequence[str]) -> str:
    name = " ".join(classes[each.label - 1].split())
    if isinstance(each, Detection):
        return f"{name} {each.score:.2f}"
    return f"{name} (crowd)" if each.crowd else name


def _tint(picture: Image.Image, mask: Rle, colour: Colour) -> None:
    x, y, width, height = map(int, coco_mask.toBbox(mask))
    if width and height:
        inside = coco_mask.decode(mask)[y : y + height, x : x + width]
        picture.paste(colour, (x, y), Image.fromarray(inside * np.uint8(_MASK_OPACITY)))


def _draw_pose(
    pen: ImageDraw.ImageDraw,
    keypoints: np.ndarray,
    skeleton: Sequence[tuple[int, int]],
    colour: Colour,
    line: int,
) -> None:
    # The third number is a visibility or a logit. Either way, above 0 means that the point is there.
    points = {i: (x, y) for i, (x, y, present) in enumerate(keypoints.tolist()) if present > 0}
    for start, end in skeleton:
        if start in points and end in points:
            pen.line([points[start], points[end]], fill=colour, width=line)
    radius = line + 1
    for x, y in points.values():
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour, outline="black")


def _colour(index: int) -> Colour:
    """Light enough for black text, and far in hue from its neighbours."""
    red, green, blue = colorsys.hls_to_rgb((0.52 + index * _GOLDEN_RATIO) % 1, 0.64, 0.95)
    return round(255 * red), round(255 * green), round(255 * blue)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    # Pillow's own font has little beyond ASCII.
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf"):
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    return ImageFont.load_default(size)
