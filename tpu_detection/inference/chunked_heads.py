"""Run an R-CNN's mask and keypoint heads as a second program, on as many chunks of slots as hold detections."""

from collections.abc import Mapping
from typing import TypeGuard

import torch
from torch import Tensor

from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.models.detector import Detector
from tpu_detection.models.rcnn.model import GeneralizedRCNN
from tpu_detection.models.rcnn.scene import first_slots
from tpu_detection.models.rcnn.two_passes import first_pass, has_two_passes, second_pass
from tpu_detection.ops.rewrites import tpu_rewrites
from tpu_detection.runtime.device import Device
from tpu_detection.runtime.program import Program

CHUNK_SLOTS = 16
"""Each chunk reads all the feature maps again, so smaller chunks would save little."""


def can_chunk(model: Detector) -> TypeGuard[GeneralizedRCNN]:
    return has_two_passes(model.eval()) and model.outputs.max_detections > CHUNK_SLOTS


class ChunkedHeads:
    """This finds the boxes, keeps the feature maps on the device, and runs the heads up to the last filled slot."""

    def __init__(self, model: GeneralizedRCNN, device: Device) -> None:
        self._model, self._device = model, device
        state = [*model.parameters(), *model.buffers()]
        self._boxes = Program(self.compute_boxes, state, device.torch, model)
        self._heads = Program(self.compute_heads, state, device.torch, model)

    def __call__(self, images: ImageBatch) -> Instances:
        """Return this host's detections on the host, in as many slots as the fullest image of any host fills."""
        device, images = self._device, self._device.upload(images)
        found, maps = self._boxes(images)
        found = device.download(found)
        (filled,) = device.hosts.most(int(found.valid.sum(1).max()))  # All hosts must run the same programs.
        results = []
        for start in range(0, filled, CHUNK_SLOTS):
            slots = torch.arange(start, start + CHUNK_SLOTS).clamp(max=filled - 1)
            chunk = Instances._make(None if field is None else field[:, slots] for field in found)
            results.append(self._heads(images, maps, device.upload(chunk)))
        if results:
            columns = zip(*device.download(results), strict=True)
            masks, keypoints = (None if parts[0] is None else torch.cat(parts, 1) for parts in columns)
            found = found._replace(masks=masks, keypoints=keypoints)
        return first_slots(found, filled)

    def compute_boxes(self, images: ImageBatch) -> tuple[Instances, Mapping[str, Tensor]]:
        with torch.no_grad(), self._device.computing(), tpu_rewrites(self._device.torch):
            return first_pass(self._model.eval(), images)

    def compute_heads(
        self, images: ImageBatch, maps: Mapping[str, Tensor], chunk: Instances
    ) -> tuple[Tensor | None, Tensor | None]:
        with torch.no_grad(), self._device.computing(), tpu_rewrites(self._device.torch):
            return second_pass(self._model, images, maps, chunk)
