"""`predict`: detections as JSON, and a picture of each image."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from tpu_detection.core.atomic_file import replacing
from tpu_detection.core.progress import progress_bar
from tpu_detection.core.records import Detection
from tpu_detection.data.bands import Pixels, to_picture
from tpu_detection.data.images import load_image, load_pixels
from tpu_detection.errors import InputError
from tpu_detection.evaluation.drawing import draw
from tpu_detection.inference.image_files import RESULTS_NAME, find_images, picture_paths
from tpu_detection.inference.sources import open_detector

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_LONGEST_JPEG_SIDE = 65500


def run(
    checkpoint: str | Path,
    inputs: Sequence[str | Path],
    *,
    out: str | Path,
    device: str | None,
    precision: str | None,
    score_threshold: float,
) -> int:
    """Returns the exit code: 1 if an input could not be read, though all the others were."""
    if not 0 <= score_threshold <= 1:
        raise InputError(f"--score-threshold is {score_threshold}. Give a number from 0 to 1, such as 0.5.")
    images, unreadable = find_images(inputs)
    if not images:
        raise InputError("\n".join(unreadable.values()) or "Give at least one image.")
    results = Path(out) / RESULTS_NAME
    pictures = picture_paths(images, Path(out))
    # Each image is kept at full size until it has been drawn, so a larger batch would hold more of them.
    saved = open_detector(
        checkpoint, device=device, precision=precision, score_threshold=score_threshold, one_image_a_chip=True
    )
    hosts, predictor = saved.hosts, saved.predictor()
    own = hosts.share(images)
    found = predictor.predict(
        _read(progress_bar("Predicting", len(own), "image", iterable=own), saved.channels, unreadable)
    )
    if hosts.count > 1:
        shares = hosts.gather(([(path, detections) for (path, _), detections in found], unreadable))
        unreadable = {path: error for _, faults in shares for path, error in faults.items()}
        if not hosts.is_first:
            return 1 if unreadable else 0
        found = (((path, load_image(path)), detections) for share, _ in shares for path, detections in share)

    counts: list[int] = []
    # Written as it comes, so that memory does not grow with the number of images.
    with replacing(results) as file:
        file.write(f'{{"version": {FORMAT_VERSION}, "classes": {json.dumps(saved.classes)}, "images": [')
        for (path, image), detections in found:
            _save(draw(image, detections, saved.classes, saved.keypoints), pictures[path])
            entry = {
                "path": str(path),
                "height": image.height,
                "width": image.width,
                "picture": pictures[path].relative_to(out).as_posix(),
                "detections": [_as_json(each, saved.classes) for each in detections],
            }
            file.write((",\n" if counts else "\n") + json.dumps(entry))
            counts.append(len(detections))
        failures = [{"path": path, "error": error} for path, error in unreadable.items()]
        file.write(f'\n], "unreadable": {json.dumps(failures)}}}\n')

    logger.info(f"Found {sum(counts)} objects in {len(counts)} images. Wrote {results}, with pictures beside it.")
    if full := counts.count(limit := saved.max_detections):
        logger.warning(f"{full} images reached the model's limit of {limit} detections, and may hold more.")
    if unreadable:
        logger.warning("\n  ".join([f"{len(unreadable)} inputs could not be read:", *unreadable.values()]))
    return 1 if unreadable else 0


def _read(
    paths: Iterable[Path], channels: int, unreadable: dict[str, str]
) -> Iterator[tuple[tuple[Path, Image.Image], Pixels]]:
    for path in paths:
        try:
            pixels = load_pixels(path, channels)
        except InputError as error:
            unreadable[str(path)] = str(error)
        else:
            yield (path, to_picture(pixels)), pixels


def _as_json(detection: Detection, classes: Sequence[str]) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "class": classes[detection.label - 1],
        "label": detection.label,
        "score": round(detection.score, 5),
        "box": [round(each, 2) for each in detection.box],
    }
    if detection.mask is not None:
        entry["mask"] = detection.mask
    if detection.keypoints is not None:
        entry["keypoints"] = detection.keypoints.round(2).tolist()
    return entry


def _save(picture: Image.Image, path: Path) -> None:
    picture.thumbnail((_LONGEST_JPEG_SIDE, _LONGEST_JPEG_SIDE))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path, quality=90)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another --out.") from error
