"""torchvision's calling convention, lists of images and targets, in front of the static core."""

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torchvision.models.detection.roi_heads import paste_masks_in_image

from tpu_detection.backend import host_of, is_xla, mark_step
from tpu_detection.backend.autograd import allow_backward
from tpu_detection.core.canvas import Size, canvases_holding, smallest_canvas
from tpu_detection.core.input_checks import check_image, check_some_foreground, check_target, on_host
from tpu_detection.core.input_listeners import note_inputs
from tpu_detection.core.padding import pad_images, pad_targets
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.errors import InputError
from tpu_detection.models.common.transform import canvas_for
from tpu_detection.models.postprocess import unpad
from tpu_detection.models.rcnn.masks import INSIDE
from tpu_detection.models.rcnn.part_checks import output_count

if TYPE_CHECKING:
    from tpu_detection.models.rcnn.model import GeneralizedRCNN

logger = logging.getLogger(__name__)


def run_on_lists(
    model: "GeneralizedRCNN", images: Sequence[Tensor], targets: Sequence[Mapping[str, Any]] | None
) -> dict[str, Tensor] | list[dict[str, Tensor]]:
    device = next(model.parameters()).device
    if is_xla(device):
        allow_backward(device)  # Leaving the block below would undo it.
    # torch_xla fails under inference_mode, and no_grad does the same job.
    grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
        # Users' loops mark no step. This mark ends their backward pass and update; the next ends our forward pass.
        mark_step(device)
        batch, gt = pad_inputs(model, images, targets if model.training else None)
        note_inputs({"images": batch, "targets": gt})
        result = model.forward_padded(batch.to(device), None if gt is None else gt.to(device))
        mark_step(device)
        if isinstance(result, dict):
            return result
        return _to_lists(result, batch, [_size(image) for image in images])


def pad_inputs(
    model: "GeneralizedRCNN", images: Sequence[Tensor], targets: Sequence[Mapping[str, Any]] | None
) -> tuple[ImageBatch, Instances | None]:
    """Check, resize and pad on the host."""
    if len(images) == 0:
        raise InputError("The list of images is empty. Pass at least one.")
    if targets is not None and (isinstance(targets, Mapping) or len(targets) != len(images)):
        given = "a single dict" if isinstance(targets, Mapping) else len(targets)
        raise InputError(f"There are {len(images)} images, so targets must be a list of as many dicts, not {given}.")

    pixels = _checked_images(model, images)
    checked = [None] * len(pixels) if targets is None else _checked_targets(model, pixels, targets)
    resized, resized_targets = zip(*map(model.transform.resize, pixels, checked), strict=True)
    sizes = [_size(image) for image in resized]
    canvas = _canvas(model, sizes)
    batch = pad_images(resized, canvas)
    if targets is None:
        return batch, None

    _make_room(model, max(len(target["boxes"]) for target in resized_targets))
    gt = pad_targets(resized_targets, model.object_slots, canvas)
    if gt.masks is not None:
        gt.masks.mul_(INSIDE)
    return batch, gt


def _canvas(model: "GeneralizedRCNN", sizes: Sequence[Size]) -> Size:
    height, width = map(max, zip(*sizes, strict=True))
    if model.canvases and (canvases_holding((height, width), model.canvases) or not model.canvas_fallback):
        return smallest_canvas(sizes, model.canvases)
    return canvas_for(model.transform, sizes)


def _checked_images(model: "GeneralizedRCNN", images: Sequence[Tensor]) -> list[Tensor]:
    if isinstance(images, Tensor):
        images = list(on_host(images))
    pixels: list[Tensor] = []
    for index, image in enumerate(images):
        image = on_host(image) if isinstance(image, Tensor) else image
        check_image(image, f"image {index}", unit_range=max(model.transform.image_mean) <= 1)
        if pixels and len(image) != len(pixels[0]):
            raise InputError(
                f"Image {index} has {len(image)} channels and image 0 has {len(pixels[0])}. Convert all to RGB."
            )
        pixels.append(image / 255 if image.dtype == torch.uint8 else image)
    return pixels


def _checked_targets(
    model: "GeneralizedRCNN", images: Sequence[Tensor], targets: Sequence[Mapping[str, Any]]
) -> Sequence[dict[str, Tensor] | None]:
    heads = model.roi_heads
    class_counts = [
        output_count(heads.box_predictor, "cls_score"),
        output_count(heads.mask_predictor, "mask_fcn_logits"),
    ]
    num_classes = min(filter(None, class_counts), default=None)
    keypoints = (output_count(heads.keypoint_predictor, "kps_score_lowres") or 0) if heads.has_keypoint() else None
    checked = [
        check_target(
            target,
            image=f"image {index}",
            size=_size(image),
            num_classes=num_classes,
            masks=heads.has_mask(),
            num_keypoints=keypoints,
        )
        for index, (image, target) in enumerate(zip(images, targets, strict=True))
    ]
    check_some_foreground([target["labels"] for target in checked], "this batch")
    return checked


def _make_room(model: "GeneralizedRCNN", objects: int) -> None:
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
    """On XLA the results stay on the host: their sizes vary, so any use of them on the device would compile."""
    sizes = [(height, width) for height, width in batch.sizes.tolist()]
    results = unpad(detections.to(host_of(detections.boxes.device)), sizes, original_sizes)
    for result, size in zip(results, original_sizes, strict=True):
        if "masks" in result:
            result["masks"] = paste_masks_in_image(result["masks"], result["boxes"], size)
    return results


def _size(image: Tensor) -> Size:
    return image.shape[-2], image.shape[-1]
