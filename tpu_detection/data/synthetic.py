"""A generated data set of coloured shapes, for trying things out with nothing to download."""

import colorsys
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

_CORNERS = {"circle": 32, "square": 4, "triangle": 3}
CLASSES = tuple(_CORNERS)


def write_shapes(folder: Path, count: int, *, size: tuple[int, int] = (128, 128), seed: int = 0) -> None:
    """Write `count` images of height and width `size`, and a COCO annotations.json with polygons."""
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id in range(1, count + 1):
        noise = rng.normal(rng.uniform(30, 110), 12, (*size, 3))
        image = Image.fromarray(noise.clip(0, 255).astype(np.uint8))
        for centre, radius in _scatter(size, rng):
            kind = int(rng.integers(len(CLASSES)))
            outline = _outline(centre, radius, _CORNERS[CLASSES[kind]], rng)
            # Each class keeps to its own third of the hues, which a model learns in a few hundred steps.
            hue = (kind + rng.uniform(-0.3, 0.3)) / len(CLASSES) % 1
            color = colorsys.hsv_to_rgb(hue, rng.uniform(0.6, 1), rng.uniform(0.7, 1))
            ImageDraw.Draw(image).polygon(outline.ravel().tolist(), tuple(round(255 * c) for c in color))
            low, high = outline.min(axis=0), outline.max(axis=0)
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": kind + 1,
                    "bbox": [*low.tolist(), *(high - low).tolist()],
                    "segmentation": [outline.ravel().tolist()],
                }
            )
        name = f"shapes_{image_id:04d}.png"
        image.save(folder / name)
        images.append({"id": image_id, "file_name": name, "height": size[0], "width": size[1]})
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES, 1)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(document), encoding="utf-8")


def _scatter(size: tuple[int, int], rng: np.random.Generator) -> list[tuple[np.ndarray, float]]:
    """Return the centres and radii of one to four discs that do not overlap."""
    discs: list[tuple[np.ndarray, float]] = []
    for _ in range(8):
        radius = rng.uniform(0.13, 0.24) * min(size)
        centre = rng.uniform(radius, np.array(size[::-1]) - radius)
        if all(np.linalg.norm(centre - other) > radius + other_radius for other, other_radius in discs):
            discs.append((centre, radius))
    return discs[:4]


def _outline(centre: np.ndarray, radius: float, corners: int, rng: np.random.Generator) -> np.ndarray:
    angles = 2 * np.pi * (rng.random() + np.arange(corners) / corners)
    return (centre + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)).round(2)
