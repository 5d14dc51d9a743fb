"""Describe what a detector takes and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tpu_detection.core.canvas import Size, canvases_holding, default_canvases, resized_size, round_up, smallest_canvas
from tpu_detection.errors import InputError
from tpu_detection.wording import counted

Task = Literal["box", "mask", "keypoint"]

_UNRESIZED_CANVAS_STEP = 128


@dataclass(frozen=True)
class Resampling:
    """How an image's new size is rounded and its pixels are computed. The defaults are torchvision's detectors'.

    rounding: `torchvision` rounds both sides down. `transformers` is the rule of its processors' `shortest_edge`.
    """

    filter: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    antialias: bool = False
    rounding: Literal["torchvision", "transformers"] = "torchvision"


@dataclass(frozen=True)
class InputSpec:
    """How images are resized, padded and normalised. The defaults are torchvision's.

    min_size: the short side. If there are several, training draws one for each image, and inference takes the last.
    max_size: the limit of the long side.
    fixed_size: a (height, width) that every image is stretched to instead.
    multiple: the number that a canvas's sides must be a multiple of.
    mean, std: a value for each channel of the images, for pixels in 0..1.
    resampling: the filter, and the rounding of the new size.
    """

    min_size: int | tuple[int, ...] = 800
    max_size: int = 1333
    fixed_size: Size | None = None
    multiple: int = 32
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    resampling: Resampling = Resampling()

    @property
    def min_sizes(self) -> tuple[int, ...]:
        return (self.min_size,) if isinstance(self.min_size, int) else tuple(self.min_size)

    @property
    def channels(self) -> int:
        return len(self.mean)

    def resized(self, original: Size, min_size: int | None = None) -> Size:
        """Return the size that an image is resized to. Without `min_size`, that is the size for inference."""
        rule = resized_size if self.resampling.rounding == "torchvision" else _processors_size
        return self.fixed_size or rule(original, min_size or self.min_sizes[-1], self.max_size)

    def default_canvases(self) -> list[Size]:
        """Return a landscape canvas, a portrait one and a square for mixed batches. A fixed size needs only one."""
        if self.fixed_size:
            return [_rounded(self.fixed_size, self.multiple)]
        return default_canvases(self.min_sizes, self.max_size, self.multiple)

    def canvas(self, size: Size, canvases: Sequence[Size] = ()) -> Size:
        """Return the smallest of `canvases` that holds a resized image, or else a default one."""
        for choices in (canvases, self.default_canvases()):
            if canvases_holding(size, choices):
                return smallest_canvas([size], choices)
        # Where the user skips resizing, an image can exceed them all. Coarse steps keep the compiles few.
        return _rounded(size, round_up(_UNRESIZED_CANVAS_STEP, self.multiple))

    def layout(self, original: Size, canvases: Sequence[Size] = ()) -> tuple[Size, Size]:
        """Return an image's size and canvas in inference."""
        size = self.resized(original)
        return size, self.canvas(size, canvases)

    def __post_init__(self) -> None:
        # Lists become tuples, and one min_size a number, so that equal specs compare equal.
        sizes = self.min_sizes
        object.__setattr__(self, "min_size", sizes if len(sizes) > 1 else sizes[0])
        for name in ("fixed_size", "mean", "std"):
            object.__setattr__(self, name, getattr(self, name) and tuple(getattr(self, name)))
        if len(self.mean) != len(self.std):
            raise InputError(
                f"mean has {counted(len(self.mean), 'value')} and std has {len(self.std)}. Give one for each channel."
            )


@dataclass(frozen=True)
class OutputSpec:
    """What a detector predicts.

    num_classes: the number of labels, including 0. None if the model cannot tell.
    max_detections: the number of detection slots for each image.
    masks: whether it trains on masks and predicts them.
    num_keypoints: None for a model without keypoints, and 0 if it cannot tell how many.
    predicts_label_zero: whether 0 is a class like any other, as in RetinaNet, and not the background.
    mask_windows: whether its masks cover `Instances.mask_windows`, and not their boxes.
    """

    num_classes: int | None
    max_detections: int = 100
    masks: bool = False
    num_keypoints: int | None = None
    predicts_label_zero: bool = False
    mask_windows: bool = False

    @property
    def task(self) -> Task:
        return "keypoint" if self.num_keypoints is not None else "mask" if self.masks else "box"


def _processors_size(size: Size, min_size: int, max_size: int) -> Size:
    """Return the size that transformers' processors resize to. They round the short side to the nearest pixel."""
    short, long = sorted(size)
    exact = max_size * short / long if long / short * min_size > max_size else min_size
    # They leave an image alone whose short side is right, even if its long side then exceeds the limit. We cannot.
    sides = max(round(exact), 1), min(long if round(exact) == short else int(exact * long / short), max_size)
    return sides if size[0] <= size[1] else sides[::-1]


def _rounded(size: Size, multiple: int) -> Size:
    return round_up(size[0], multiple), round_up(size[1], multiple)
