"""Run a model over images of any size, in batches of a few fixed shapes."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.models.detection.roi_heads import expand_boxes, expand_masks

from tpu_detection.core import rle
from tpu_detection.core.canvas import Size, round_up
from tpu_detection.core.padding import pad_images
from tpu_detection.core.records import Detection, Rle
from tpu_detection.core.resizing import resize_to_floats
from tpu_detection.core.specs import InputSpec, Resampling
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.data.pixels.bands import Pixels, to_array
from tpu_detection.errors import InputError
from tpu_detection.inference.step import DelegatedInferenceStep, InferenceStep
from tpu_detection.models.detector import Detector
from tpu_detection.models.postprocess import unpad
from tpu_detection.ops.window_masks import positive_pixels
from tpu_detection.runtime.device import Device
from tpu_detection.runtime.hosts import ONE_HOST, Hosts

Key = TypeVar("Key")
LabelZero = Literal["background", "class", "unknown"]
"""What label 0 means in a model that can predict it, such as RetinaNet. If it is a class, all labels move up by one."""

_LEAST_LEARNT_SCORE = 0.25
"""The scores of an output that was never trained on an object stay far below this."""

_PHOTO_RATIOS = (4 / 3, 3 / 2)


def photo_canvases(inputs: InputSpec) -> list[Size]:
    """Return the default canvases, and smaller ones that fit the usual shapes of photographs either way up."""
    canvases, short = inputs.default_canvases(), inputs.min_sizes[-1]
    for ratio in () if inputs.fixed_size else _PHOTO_RATIOS:
        if short * ratio < inputs.max_size:
            height, width = round_up(short, inputs.multiple), round_up(int(short * ratio), inputs.multiple)
            canvases += [(height, width), (width, height)]
    return canvases


class _Resized(NamedTuple):
    key: Any
    pixels: Tensor
    original_size: Size


class Predicts(Protocol):
    def predict(self, items: Iterable[tuple[Key, Pixels]]) -> Iterator[tuple[Key, list[Detection]]]: ...


class PaddedPredictor:
    """This groups images by canvas, pads them into batches, and maps the detections back.

    step: runs a padded batch of `batch_size`. layout: gives an image's resized size and its canvas.
    """

    def __init__(
        self,
        step: Callable[[ImageBatch], Instances],
        layout: Callable[[Size], tuple[Size, Size]],
        inputs: InputSpec,
        batch_size: int = 1,
        hosts: Hosts = ONE_HOST,
        label_zero: LabelZero = "background",
    ) -> None:
        self._channels, self._resampling, self._label_zero = inputs.channels, inputs.resampling, label_zero
        self._step, self._layout, self._batch_size, self._hosts = step, layout, batch_size, hosts

    @staticmethod
    def of(
        model: Detector,
        device: Device,
        *,
        canvases: Sequence[Size] | None,
        batch_size: int,
        label_zero: LabelZero = "background",
        chunked: bool = False,
    ) -> "PaddedPredictor":
        """Make a predictor that runs `model` on `device`.

        canvases: the padded sizes to use. An image that fits none of them gets one of the model's defaults.
        batch_size: for all chips together.
        chunked: as for `InferenceStep`.
        """
        inputs, hosts = model.inputs, device.hosts
        layout = partial(inputs.layout, canvases=canvases or ())
        step = (DelegatedInferenceStep if device.is_delegated else InferenceStep)(
            model, device, label_zero != "background", chunked
        )
        return PaddedPredictor(step, layout, inputs, batch_size // hosts.count, hosts, label_zero)

    def predict(self, items: Iterable[tuple[Key, Pixels]]) -> Iterator[tuple[Key, list[Detection]]]:
        """Yield each key once, with detections in its image's pixels, best first. Each host passes its own items.

        Images wait for others of their own canvas, so the order can change, but no result depends on it.
        """
        batches = self._batches(items)
        own = next(batches, None)
        # All hosts must run the same program. One that has nothing for it runs a blank batch.
        while wanted := [canvas for canvas in self._hosts.gather(own and own[0]) if canvas]:
            canvas = statistics.mode(wanted)
            if own and own[0] == canvas:
                yield from self._run(own[1], canvas)
                own = next(batches, None)
            else:
                self._step(pad_images([torch.zeros(self._channels, *canvas)] * self._batch_size, canvas))

    def _batches(self, items: Iterable[tuple[Any, Pixels]]) -> Iterator[tuple[Size, list[_Resized]]]:
        waiting: dict[Size, list[_Resized]] = defaultdict(list)
        for key, image in items:
            image = to_array(image, self._channels)
            original_size = (image.shape[0], image.shape[1])
            size, canvas = self._layout(original_size)
            waiting[canvas].append(_Resized(key, _resize(image, size, self._resampling), original_size))
            if len(waiting[canvas]) == self._batch_size:
                yield canvas, waiting.pop(canvas)
        yield from waiting.items()

    def _run(self, batch: list[_Resized], canvas: Size) -> Iterator[tuple[Any, list[Detection]]]:
        # A smaller batch would compile again.
        filled = batch + batch[-1:] * (self._batch_size - len(batch))
        padded = self._counted_from_one(self._step(pad_images([each.pixels for each in filled], canvas)))
        sizes = [(each.pixels.shape[1], each.pixels.shape[2]) for each in filled]
        outputs = unpad(padded, sizes, [each.original_size for each in filled])
        for each, output in zip(batch, outputs, strict=False):
            yield each.key, _detections(output, each.original_size)

    def _counted_from_one(self, found: Instances) -> Instances:
        assert found.labels is not None and found.scores is not None
        if self._label_zero == "class":
            return found._replace(labels=found.labels + 1)
        is_zero = found.valid & (found.labels == 0)
        if self._label_zero == "unknown" and (found.scores[is_zero] > _LEAST_LEARNT_SCORE).any():
            raise InputError(
                "The model finds objects of label 0, which has no name, so its classes seem to count from 0. Pass "
                "`classes` with a name for each of its labels, 0 included. If 0 is no class, set model.class_names."
            )
        return found._replace(valid=found.valid & ~is_zero)


def _resize(image: np.ndarray, size: Size, resampling: Resampling) -> Tensor:
    """Resize a channel at a time, since a large photograph is a gigabyte of floats."""
    kind = np.uint8 if image.dtype == np.uint8 else np.float32
    channels = (torch.from_numpy(each.astype(kind)) for each in image.transpose(2, 0, 1))
    return torch.cat([resize_to_floats(channel[None], size, resampling) for channel in channels])


def _detections(output: dict[str, Tensor], size: Size) -> list[Detection]:
    boxes, masks, windows, keypoints = output["boxes"], *map(output.get, ("masks", "mask_windows", "keypoints"))

    def mask(index: int) -> Rle | None:
        if masks is None:
            return None
        if windows is None:
            return _encode_mask(masks[index], boxes[index], size)
        pixels, top, left = positive_pixels(masks[index, 0], windows[index].tolist(), size)
        return rle.from_crop(pixels, left, top, *size)

    if keypoints is not None:
        keypoints = torch.cat([keypoints[..., :2], output["keypoints_scores"][..., None]], dim=-1).double()
    rows = zip(output["labels"].tolist(), boxes.tolist(), output["scores"].tolist(), strict=True)
    return [
        Detection(
            label=label,
            box=tuple(box),
            score=score,
            mask=mask(i),
            keypoints=None if keypoints is None else keypoints[i].numpy(),
        )
        for i, (label, box, score) in enumerate(rows)
    ]


def _encode_mask(probabilities: Tensor, box: Tensor, size: Size) -> Rle:
    """Encode the pixels that torchvision's `paste_masks_in_image` puts above 0.5, computing only those in the box.

    probabilities: [1, h, w] in the box.
    """
    bordered, scale = expand_masks(probabilities[None].float(), padding=1)
    x1, y1, x2, y2 = expand_boxes(box[None], scale)[0].long().tolist()
    inside = interpolate(bordered, (max(y2 - y1 + 1, 1), max(x2 - x1 + 1, 1)), mode="bilinear")[0, 0] > 0.5
    left, top = max(x1, 0), max(y1, 0)
    crop = inside[top - y1 : max(size[0] - y1, 0), left - x1 : max(size[1] - x1, 0)]
    return rle.from_crop(crop.numpy(), left, top, *size)
