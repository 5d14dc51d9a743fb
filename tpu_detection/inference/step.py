"""An inference step, as one program for each canvas."""

import torch
from torch import nn

from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.runtime.device import Device
from tpu_detection.runtime.memory import explaining_lack_of_memory
from tpu_detection.runtime.program import Program, move_model


class InferenceStep:
    def __init__(self, model: nn.Module, device: Device) -> None:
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
            return self._device.download(self._program(self._device.upload(images)))

    def compute(self, images: ImageBatch) -> Instances:
        self.model.eval()
        with torch.no_grad(), self._device.computing():
            return self.model(images)
