"""torchvision's calling convention, lists of images and targets, in front of the static core."""

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tpu_detection.backend import front_end_of, host_of, mark_step
from tpu_detection.core.canvas import Size, canvases_holding, smallest_canvas
from tpu_detection.core.input_checks import check_foreground, check_image, check_target, on_host
from tpu_detection.core.input_listeners import note_inputs
from tpu_detection.core.padding import pad_images, pad_targets
from tpu_detection.core.structures import INSIDE, ImageBatch, Instances
from tpu_detection.errors import InputError
from tpu_detection.models.postprocess import pasted, unpad
from tpu_detection.models.replayed_calls import call_padded
from tpu_detection.wording import counted

if TYPE_CHECKING:
    from tpu_detection.models.detector import Detector

logger = logging.getLogger(__name__)


def run_on_lists(
    model: "Detector", images: Sequence[Tensor], targets: Sequence[Mapping[str, Any]] | None
) -> dict[str, Tensor] | list[dict[str, Tensor]]:
    device = next(model.parameters()).device
    _require_host_work(device)
    front_end_of(device).allow_backward(device)  # Leaving the block below would undo it.
    # torch_xla fails under inference_mode, and no_grad does the same job.
    grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
        # Users' loops mark no step. This mark ends their backward pass and update; the next ends our forward pass.
        mark_step(device)
        batch, gt = pad_inputs(model, images, targets if model.training else None)
        note_inputs({"images": batch, "targets": gt})
        result = call_padded(model, batch.to(device), None if gt is None else gt.to(device))
        mark_step(device)
        if isinstance(result, dict):
            return result
        return _to_lists(result, batch, [_size(image) for image in images])


def _require_host_work(device: torch.device) -> None:
    """Refuse to be traced as one graph, since lists are checked, resized and padded on the host."""
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        raise InputError(
            "A call on lists cannot be traced or exported. Pass tpu_detection.to_torchvision(model) to "
            "torch.onnx.export or torch.jit.trace. `tpu-detection export` writes a trained run as ONNX or pt2."
        )
    if front_end_of(device).requires_one_graph():
        raise InputError(
            "With full_graph=True the model takes only padded batches. Call images, targets = model.pad(images, "
            "targets) outside the compiled function, and pass both on the device."
        )


def pad_inputs(
    model: "Detector", images: Sequence[Tensor], targets: Sequence[Mapping[str, Any]] | None
) -> tuple[ImageBatch, Instances | None]:
    """Check, resize and pad on the host."""
    if len(images) == 0:
        raise InputError("The list of images is empty. Pass at least one.")
    if targets is not None and (isinstance(targets, Mapping) or len(targets) != len(images)):
        given = "a single dict" if isinstance(targets, Mapping) else len(targets)
        raise InputError(
            f"Got {counted(len(images), 'image')}, so targets must be a list of as many dicts, not {given}."
        )

    pixels = _checked_images(model, images)
    if not model.training:
        _require_tiles(model, pixels)
    checked = [None] * len(pixels) if targets is None else _checked_targets(model, pixels, targets)
    resized, resized_targets = zip(*map(model.resize, pixels, checked), strict=True)
    sizes = [_size(image) for image in resized]
    canvas = _canvas(model, sizes)
    batch = pad_images(resized, canvas)
    if targets is None:
        return batch, None

    most = max(len(target["boxes"]) for target in resized_targets)
    require_room_for_objects(model, most)
    _make_room(model, most)
    gt = pad_targets(resized_targets, model.object_slots, canvas)
    if gt.masks is not None:
        gt.masks.mul_(INSIDE)
    return batch, gt


def _canvas(model: "Detector", sizes: Sequence[Size]) -> Size:
    height, width = map(max, zip(*sizes, strict=True))
    if model.canvases and (canvases_holding((height, width), model.canvases) or not model.canvas_fallback):
        return smallest_canvas(sizes, model.canvases)
    return model.inputs.canvas((height, width))


def _checked_images(model: "Detector", images: Sequence[Tensor]) -> list[Tensor]:
    if isinstance(images, Tensor):
        images = list(on_host(images))
    pixels: list[Tensor] = []
    for index, image in enumerate(images):
        image = on_host(image) if isinstance(image, Tensor) else image
        check_image(image, f"image {index}", unit_range=0 < max(model.inputs.mean) <= 1)
        pixels.append(image / 255 if image.dtype == torch.uint8 else image)
    channels = max(map(len, pixels))
    for index, image in enumerate(pixels):
        if len(image) not in (1, channels):
            raise InputError(f"Image {index} has {len(image)} channels and another has {channels}. Convert all to RGB.")
    return [image.expand(channels, -1, -1) for image in pixels]


def _checked_targets(
    model: "Detector", images: Sequence[Tensor], targets: Sequence[Mapping[str, Any]]
) -> Sequence[dict[str, Tensor] | None]:
    spec = model.outputs
    checked = [
        check_target(
            target,
            image=f"image {index}",
            size=_size(image),
            num_classes=spec.num_classes,
            masks=spec.masks,
            num_keypoints=spec.num_keypoints,
        )
        for index, (image, target) in enumerate(zip(images, targets, strict=True))
    ]
    if not spec.predicts_label_zero:
        check_foreground([target["labels"] for target in checked])
    return checked


def require_room_for_objects(model: "Detector", objects: int) -> None:
    if model.most_objects is not None and objects > model.most_objects:
        raise InputError(
            f"An image has {objects} objects, but the model can learn from and find only {model.most_objects}, one for "
            "each query. Build it with more queries (num_queries), or train on tiles."
        )


def _require_tiles(model: "Detector", images: Sequence[Tensor]) -> None:
    for index, (height, width) in enumerate(map(_size, images)):
        if model.trained_tile and max(height, width) > model.trained_tile:
            raise InputError(
                f"Image {index} is {width}x{height}, but the model was trained on tiles of {model.trained_tile} "
                "pixels, and would see its objects too small. tpu_detection.predict(model, images) cuts the tiles and "
                "joins the results. To take the image whole, set model.trained_tile = None."
            )


def _make_room(model: "Detector", objects: int) -> None:
    slots = max(model.object_slots, 1)
    while slots < objects:
        slots *= 2
    if slots != model.object_slots:
        logger.warning(
            "An image has %d objects, so the object slots grow from %d to %d. XLA compiles again for that; set "
            "model.object_slots beforehand to avoid it.",
            objects,
            model.object_slots,
            slots,
        )
        model.object_slots = slots


def _to_lists(detections: Instances, batch: ImageBatch, original_sizes: list[Size]) -> list[dict[str, Tensor]]:
    """Return torchvision's list of dicts. From a TPU they go to the host, since each new size would compile."""
    sizes = [(height, width) for height, width in batch.sizes.tolist()]
    results = unpad(detections.to(host_of(detections.boxes.device)), sizes, original_sizes)
    return list(map(pasted, results, original_sizes))


def _size(image: Tensor) -> Size:
    return image.shape[-2], image.shape[-1]
