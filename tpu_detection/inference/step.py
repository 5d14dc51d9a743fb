"""An inference step, as one program for each canvas."""

import math

import torch

from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.errors import InputError
from tpu_detection.models.common.detections import detect_objects
from tpu_detection.models.detector import Detector
from tpu_detection.runtime.device import Device
from tpu_detection.runtime.memory import explaining_lack_of_memory
from tpu_detection.runtime.program import Program, move_model


class InferenceStep:
    def __init__(self, model: Detector, device: Device) -> None:
        self.model = move_model(model, device.torch)
        self._device = device
        self._program = Program(self.compute, [*model.parameters(), *model.buffers()], device.torch, model)

    def __call__(self, images: ImageBatch) -> Instances:
        """Padded detections for this host's images, on the host."""
        advice = (
            f"Inference on {list(images.pixels.shape)} does not fit in the device's memory. Use bf16, smaller images "
            "or fewer proposals and detections."
        )
        with torch.inference_mode(False), self._device.products(), explaining_lack_of_memory(advice):
            found = self._device.download(self._program(self._device.upload(images)))
        labels, limit = found.labels[found.valid], self.model.outputs.num_classes or math.inf
        if len(wrong := labels[(labels < 1) | (labels >= limit)]):
            raise InputError(
                f"{type(self.model).__name__}.detect gave the label {int(wrong[0])}. Labels run from 1 to "
                "outputs.num_classes - 1: mark other slots as not valid."
            )
        return found

    def compute(self, images: ImageBatch) -> Instances:
        self.model.eval()
        with torch.no_grad(), self._device.computing():
            return detect_objects(self.model, images)
