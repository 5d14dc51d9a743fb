"""A training step and an inference step, each one program for each canvas."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from tpu_detection.backend import constant
from tpu_detection.runtime.device import Device
from tpu_detection.runtime.program import Program, move_model
from tpu_detection.stages import stage
from tpu_detection.structures import ImageBatch, Instances


class TrainStep:
    """Forward, backward and SGD with momentum. A step whose gradient is not finite changes nothing."""

    def __init__(
        self,
        model: nn.Module,
        device: Device,
        *,
        momentum: float,
        weight_decay: float,
        clip_norm: float | None,
    ) -> None:
        self.model = move_model(model, device.torch)
        self.loss_names: list[str] = []
        self._device = device
        self._momentum, self._weight_decay, self._clip_norm = momentum, weight_decay, clip_norm
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        # Made on the host: zeros made on the device would be a program of their own.
        self._velocities = [torch.zeros(weight.shape).to(device.torch) for weight in self._weights]
        self._statistics = [
            buffer for module in model.modules() if isinstance(module, _BatchNorm) for buffer in module.buffers()
        ]
        self.state: list[Tensor] = [*model.parameters(), *model.buffers(), *self._velocities]
        self._program = Program(self.compute, self.state, device.torch)

    def __call__(self, images: ImageBatch, targets: Instances, lr: float) -> Tensor:
        """The losses, on the device, in the order of `loss_names`."""
        # A Python number or a 0-d tensor would compile again when it reached 0 or 1.
        return self._program(images, targets, torch.tensor([lr], dtype=torch.float32))

    def compute(self, images: ImageBatch, targets: Instances, lr: Tensor) -> Tensor:
        self.model.train()
        statistics = [buffer.clone() for buffer in self._statistics]
        with self._device.autocast():
            losses = self.model(images, targets)
        self.loss_names = list(losses)
        values = torch.stack(list(losses.values()))
        gradients = torch.autograd.grad(values.sum(), self._weights, allow_unused=True)
        with stage("optimizer"), torch.no_grad():
            finite = self._update(gradients, lr[0])
            for buffer, before in zip(self._statistics, statistics, strict=True):
                buffer.copy_(torch.where(finite, buffer, before))
        return values.detach()

    def _update(self, gradients: tuple[Tensor | None, ...], lr: Tensor) -> Tensor:
        """Returns whether the gradient was finite."""
        norm = torch.stack([(each * each).sum() for each in gradients if each is not None]).sum().sqrt()
        finite = norm < constant(torch.inf, norm)
        scale = None if self._clip_norm is None else (self._clip_norm / (norm + 1e-6)).clamp(max=1)
        for weight, velocity, gradient in zip(self._weights, self._velocities, gradients, strict=True):
            if gradient is None:
                continue
            change = (gradient if scale is None else gradient * scale) + self._weight_decay * weight
            velocity.copy_(torch.where(finite, self._momentum * velocity + change, velocity))
            weight.copy_(torch.where(finite, weight - lr * velocity, weight))
        return finite


class InferenceStep:
    def __init__(self, model: nn.Module, device: Device) -> None:
        self.model = move_model(model, device.torch)
        self._device = device
        self._program = Program(self.compute, [*model.parameters(), *model.buffers()], device.torch)

    def __call__(self, images: ImageBatch) -> Instances:
        """Padded detections, on the host."""
        with torch.inference_mode(False):
            return self._program(images).to("cpu")

    def compute(self, images: ImageBatch) -> Instances:
        self.model.eval()
        with torch.no_grad(), self._device.autocast():
            return self.model(images)
