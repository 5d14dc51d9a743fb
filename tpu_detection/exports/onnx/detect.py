"""Detect objects with detector.onnx. This file needs only NumPy, Pillow and ONNX Runtime.

As a command, `python detect.py IMAGE ...` prints a line of JSON for each image. From Python:

    from detect import Detector
    found = Detector().detect("photo.jpg", score_threshold=0.5)
    print(found["names"], found["scores"], found["boxes"])
"""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

MODEL_FILE = "detector.onnx"
DEFAULT_THRESHOLD = 0.5
_BESIDE = Path(__file__).with_name(MODEL_FILE)
_MODES = {1: "L", 3: "RGB"}
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "JPEG2000", "PPM")
"""Pillow reads some other formats by running another program."""
_TIFF_BITS = 258


class Detector:
    """This runs a model file, by default the one beside this script. All that it needs is in that file's metadata."""

    def __init__(
        self,
        model: str | os.PathLike[str] = _BESIDE,
        *,
        threads: int = 0,
        providers: Sequence[Any] = ("CPUExecutionProvider",),
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3  # It would warn of each optional input.
        try:
            self.session = onnxruntime.InferenceSession(os.fspath(model), options, providers=list(providers))
        except Exception as error:  # ONNX Runtime's errors have no other common class.
            raise ValueError(f"{model} is missing or damaged: {error}") from error
        first, stored = self.session.get_inputs()[0], self.session.get_modelmeta().custom_metadata_map
        if first.name != "image" or "classes" not in stored:
            raise ValueError(f"{model} is not the file for images of any size. Use the export's {MODEL_FILE}.")
        self.channels: int = first.shape[2]
        self.task: str = json.loads(stored["task"])
        self.classes: list[str] = json.loads(stored["classes"])
        self.tile: int | None = json.loads(stored["tile"])
        """The side of the tiles that the model was trained on. A larger image is refused, unless this is None."""
        self._best, self._ranges = json.loads(stored["thresholds"]), json.loads(stored["pixel_range"]) or {}

    def detect(self, image: Any, score_threshold: float | str = DEFAULT_THRESHOLD) -> dict[str, np.ndarray]:
        """Return `boxes`, `scores`, `labels`, `names`, and `masks` or `keypoints`, in pixels of the upright image.

        image: a path, a PIL image, or a uint8 array [height, width, channels].
        score_threshold: a number, "auto" for each class's threshold with the best F1, or a file of `--save-thresholds`.
        """
        pixels = self._pixels(image)
        if self.tile and max(pixels.shape[:2]) > self.tile:
            raise ValueError(
                f"The image is {pixels.shape[1]}x{pixels.shape[0]}, but the model was trained on tiles of {self.tile} "
                "pixels, and would see its objects too small. Pass it tiles of that size, or use `tpu-detection "
                "predict`, which cuts and joins them. To take it whole, set detector.tile = None, or pass --whole."
            )
        found = self.run(pixels, self.thresholds(score_threshold))
        return found | {"names": np.array(self.classes)[found["labels"] - 1]}

    def run(self, pixels: np.ndarray, thresholds: Any, mask_range: Sequence[int] = ()) -> dict[str, np.ndarray]:
        """Pass these inputs to the model unchecked, and return its outputs by name."""
        feed = {"image": np.ascontiguousarray(pixels), "score_threshold": np.array(thresholds, np.float32, ndmin=1)}
        if mask_range and self.task == "mask":
            feed["mask_range"] = np.array(mask_range, np.int64)
        names = [each.name for each in self.session.get_outputs()]
        return dict(zip(names, self.session.run(names, feed), strict=True))

    def thresholds(self, wanted: float | str) -> list[float]:
        """Return each class's threshold, for a number, "auto" or the name of a file."""
        if wanted == "auto" and not self._best:
            raise ValueError("This model has no measured thresholds, so `auto` cannot work. Give a number such as 0.5.")
        try:
            chosen: Any = {"overall": wanted}
            if isinstance(wanted, str | os.PathLike):
                chosen = self._best if wanted == "auto" else json.loads(Path(wanted).read_bytes())["thresholds"]
            own = chosen.get("classes", {})
            values = [float(own.get(name, chosen["overall"])) for name in self.classes]
            if own.keys() <= set(self.classes) and all(0 <= value <= 1 for value in values):
                return values
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            pass
        raise ValueError(
            f"The score threshold is {wanted!r}. Give a number from 0 to 1, auto, or a file that `tpu-detection "
            "evaluate --save-thresholds` wrote for this model's classes."
        )

    def _pixels(self, image: Any) -> np.ndarray:
        if isinstance(image, str | os.PathLike):
            Image.init()
            with Image.open(image, formats=[name for name in _FORMATS if name in Image.OPEN]) as opened:
                return self._pixels(opened)
        pixels = np.atleast_3d(self._converted(image) if isinstance(image, Image.Image) else image)
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (self.channels,) or not pixels.size:
            raise ValueError(
                f"The image is {pixels.dtype} {list(pixels.shape)}, but the model takes uint8 "
                f"[height, width, {self.channels}]. Pass such an array, or use `tpu-detection predict`."
            )
        return pixels

    def _converted(self, image: Image.Image) -> np.ndarray:
        """Return the upright pixels. Grey of over 8 bits is scaled as in training, where Pillow would clip it."""
        is_deep_grey = image.mode[0] in "IF"
        ranges = self._ranges.get("float" if image.mode == "F" else "integer", ())
        if (len(ranges) != 1) if is_deep_grey else _has_deep_colours(image):
            raise ValueError(
                "The image has over 8 bits, and the runner cannot scale it as in training. Scale it to a uint8 array "
                "yourself, or use `tpu-detection predict`."
            )
        image = ImageOps.exif_transpose(image) or image
        if is_deep_grey:
            ((black, white),) = np.array(ranges, np.float32)
            grey = np.nan_to_num((np.asarray(image, np.float32).clip(black, white) - black) / (white - black))
            image = Image.fromarray((grey * 255).round().astype(np.uint8))
        if "transparency" in image.info:
            image = image.convert("RGBA")  # Pillow warns of any other conversion.
        return np.asarray(image.convert(_MODES[self.channels]) if self.channels in _MODES else image)


def _has_deep_colours(image: Image.Image) -> bool:
    """True for a file of 16-bit colours, of which Pillow would keep only the high bytes."""
    in_tiff = np.max(getattr(image, "tag_v2", {}).get(_TIFF_BITS, 8)) > 8
    return bool(in_tiff) or (image.format == "PNG" and any(";16" in tile[3] for tile in getattr(image, "tile", ())))


def run_lengths(mask: np.ndarray) -> dict[str, list[int]]:
    """Encode a mask as COCO does: the lengths of alternating runs of 0 and 1, column by column."""
    edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=False))
    return {"size": list(mask.shape), "counts": np.diff(edges, prepend=0, append=mask.size).tolist()}


def _as_json(found: dict[str, np.ndarray], index: int) -> dict[str, Any]:
    row = {"class": str(found["names"][index]), "label": int(found["labels"][index])}
    row |= {
        "score": round(float(found["scores"][index]), 4),
        "box": found["boxes"][index].astype(float).round(2).tolist(),
    }
    if "masks" in found:
        row["mask"] = run_lengths(found["masks"][index])
    if "keypoints" in found:
        row["keypoints"] = found["keypoints"][index].astype(float).round(2).tolist()
    return row


def _number_or_auto(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Detect objects, and print a line of JSON for each image.")
    add = parser.add_argument
    add("images", nargs="+", metavar="IMAGE")
    text = "a number, auto for each class's threshold with the best F1, or a file of them; default: %(default)s"
    add("--score-threshold", type=_number_or_auto, default=DEFAULT_THRESHOLD, metavar="X", help=text)
    add("--model", default=_BESIDE, metavar="FILE", help="default: beside this script")
    add("--whole", action="store_true", help="shrink an image that exceeds the tiles of training")
    arguments, status = parser.parse_args(argv), 0
    try:
        detector = Detector(arguments.model)
        detector.thresholds(arguments.score_threshold)
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    if arguments.whole:
        detector.tile = None
    for path in arguments.images:
        try:
            found = detector.detect(path, arguments.score_threshold)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:  # Pillow raises all four.
            advice = "" if isinstance(error, ValueError) else ". Check the path and the file."
            print(f"error: {path!r}: {getattr(error, 'strerror', None) or error}{advice}", file=sys.stderr)
            status = 1
            continue
        print(json.dumps({"path": path, "detections": [_as_json(found, i) for i in range(len(found["scores"]))]}))
    return status


if __name__ == "__main__":
    sys.exit(main())
