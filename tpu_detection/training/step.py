"""A training step, as one program for each canvas."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tpu_detection.backend import constant
from tpu_detection.config import OptimizerConfig
from tpu_detection.core.step_parts import step_part
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.errors import InputError
from tpu_detection.models.detector import Detector
from tpu_detection.runtime.device import Device
from tpu_detection.runtime.program import Program, move_model
from tpu_detection.training.buffers import Buffers
from tpu_detection.training.ema import WeightEma
from tpu_detection.training.optimizer import Optimizer, total_norm

UNAVERAGED = "unaveraged/"


class Outcome(NamedTuple):
    losses: Tensor
    """The losses, in the order of `TrainStep.loss_names`."""
    gradient_norm: Tensor
    """The norm before clipping. The step was skipped if this is not finite."""


class TrainStep:
    """Runs the forward pass, the backward pass and the update. A step whose gradient is not finite changes nothing.

    micro_batches: how many calls have their gradients averaged into one update.
    saved: the `training_state` from a checkpoint, to resume from. `model` then holds that checkpoint's weights.
    """

    def __init__(
        self,
        model: Detector,
        device: Device,
        settings: OptimizerConfig,
        micro_batches: int = 1,
        saved: Mapping[str, Tensor] | None = None,
    ) -> None:
        # A module that the user put in eval mode stays in it, unless the whole model was in eval mode.
        self._kept_in_eval = [each for each in model.modules() if model.training and not each.training]
        for buffer in model.buffers():
            if 0 in buffer.stride():  # An expanded tensor cannot be written to.
                buffer.data = buffer.contiguous()
        self._average = WeightEma(model, settings.ema) if settings.ema else None
        if saved and self._average:
            model.load_state_dict({key: saved[UNAVERAGED + key] for key in model.state_dict()})
        self.constants = {
            name for name, buffer in model.named_buffers(remove_duplicate=False) if not buffer.cpu().isfinite().all()
        }
        """The names of buffers that were not finite from the start, such as attention masks, and so go unchecked."""
        self.model = move_model(model, device.torch)
        self.result = move_model(self._average.model, device.torch) if self._average else model
        """The model to evaluate and to save: the EMA copy if there is one."""
        self.loss_names: list[str] = []
        self._device, self._micro_batches = device, micro_batches
        self._buffers = Buffers(model, accumulates=micro_batches > 1)
        self.optimizer = Optimizer(model, settings, saved)
        self._weights = self.optimizer.weights
        accumulated = self._weights if micro_batches > 1 else {}
        self._sums = {name: torch.zeros(weight.shape).to(device.torch) for name, weight in accumulated.items()}
        models = nn.ModuleList([self.model, self.result])
        self.state = [*models.parameters(), *models.buffers(), *self.optimizer.state.values(), *self._sums.values()]
        self.state += self._buffers.at_last_update.values()
        self._program = Program(self.compute, self.state, device.torch, self.model)

    def __call__(self, images: ImageBatch, targets: Instances, lr: float, *, last: bool = True) -> Outcome:
        """Train on this host's rows of a micro-batch, and update the weights if it is the `last` one."""
        # A Python number or a 0-d tensor would compile again when it reached 0 or 1.
        controls = torch.tensor([lr, last], dtype=torch.float32)
        with self._device.matmul_precision():
            return self._program(*self._device.upload((images, targets)), controls)

    def training_state(self) -> dict[str, Tensor]:
        """Return the tensors that resuming needs besides the weights of `result`."""
        unaveraged = self.model.state_dict() if self._average else {}
        return self.optimizer.state | {UNAVERAGED + key: value for key, value in unaveraged.items()}

    def compute(self, images: ImageBatch, targets: Instances, controls: Tensor) -> Outcome:
        self.model.train()
        for module in self._kept_in_eval:
            module.training = False
        snapshot = self._buffers.snapshot()
        with self._device.computing():
            losses = self.model(images, targets)
        if not (
            isinstance(losses, Mapping)
            and losses
            and all(isinstance(each, Tensor) and each.dim() == 0 for each in losses.values())
        ):
            raise InputError(f"{type(self.model).__name__}.losses must return a dict of scalar tensors.")
        self.loss_names = list(losses)
        values = torch.stack(list(losses.values()))
        found = torch.autograd.grad(values.sum(), list(self._weights.values()), allow_unused=True)
        gradients = {name: each for name, each in zip(self._weights, found, strict=True) if each is not None}
        with step_part("optimizer"), torch.no_grad():
            lr, last = controls[0], controls[1].bool()
            if peers := self._device.peers:
                joined = not self._device.front_end.compiles
                values, *means = peers.means([values, *gradients.values()], joined=joined)
                gradients = dict(zip(gradients, means, strict=True))
            if self._sums:
                gradients = self._accumulate(gradients, last)
            norm = total_norm(list(gradients.values()))
            finite = norm < constant(torch.inf, norm)
            self._buffers.commit_or_undo(snapshot, finite, last)
            self.optimizer.update(gradients, norm, lr, finite & last)
            if self._average:
                latest, averaged = self._weights | self._buffers.tensors, {*self._weights, *self._buffers.statistics}
                self._average.update(latest, averaged, self.optimizer.updates, finite & last)
        return Outcome(values.detach(), norm)

    def _accumulate(self, gradients: dict[str, Tensor], last: Tensor) -> dict[str, Tensor]:
        totals = {name: self._sums[name] + each / self._micro_batches for name, each in gradients.items()}
        for name, total in totals.items():
            self._sums[name].copy_(torch.where(last, constant(0, total), total))
        return totals
