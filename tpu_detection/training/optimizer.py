"""SGD, AdamW and the average of the weights, written so that the device itself can skip a step.

torch.optim keeps its step count and rate on the host, which compiles again, and cannot skip without a read.
"""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from tpu_detection.backend import constant
from tpu_detection.config import OptimizerConfig

_ADAM_EPSILON = 1e-8


class Optimizer:
    """saved: the `state` of an earlier one."""

    def __init__(
        self, weights: Mapping[str, Tensor], settings: OptimizerConfig, saved: Mapping[str, Tensor] | None = None
    ) -> None:
        self._weights, self._settings = weights, settings
        moments = ("momentum", "square") if settings.name == "adamw" else ("momentum",)
        shapes = {f"{moment}/{name}": each.shape for moment in moments for name, each in weights.items()}
        device = next(iter(weights.values())).device
        # Made on the host: zeros made on the device would be a program of their own.
        self.state = {
            key: (saved[key] if saved else torch.zeros(shape)).to(device)
            for key, shape in {**shapes, "updates": (1,)}.items()
        }

    @property
    def updates(self) -> Tensor:
        """The steps taken, without those that were skipped."""
        return self.state["updates"][0]

    def update(self, gradients: Mapping[str, Tensor], norm: Tensor, lr: Tensor, allowed: Tensor) -> None:
        """norm: that of all the gradients. Nothing changes unless `allowed`."""
        limit = self._settings.clip_norm
        scale = None if limit is None else (limit / (norm + 1e-6)).clamp(max=1)
        rule = self._adamw if self._settings.name == "adamw" else self._sgd
        for name, gradient in gradients.items():
            weight = self._weights[name]
            direction, moments = rule(name, weight, gradient if scale is None else gradient * scale)
            for key, value in moments.items():
                assign_if(allowed, self.state[key], value)
            assign_if(allowed, weight, weight - lr * direction)
        self.state["updates"].add_(allowed.float())

    def _sgd(self, name: str, weight: Tensor, gradient: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        key, settings = f"momentum/{name}", self._settings
        velocity = settings.momentum * self.state[key] + (gradient + settings.weight_decay * weight)
        return velocity, {key: velocity}

    def _adamw(self, name: str, weight: Tensor, gradient: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        settings, moments = self._settings, {}

        def unbiased(key: str, decay: float, value: Tensor) -> Tensor:
            moments[key] = decay * self.state[key] + (1 - decay) * value
            return moments[key] / (1 - constant(decay, value) ** (self.updates + 1))

        mean = unbiased(f"momentum/{name}", settings.momentum, gradient)
        square = unbiased(f"square/{name}", settings.beta2, gradient * gradient)
        return mean / (square.sqrt() + _ADAM_EPSILON) + settings.weight_decay * weight, moments


class Average:
    """An exponential moving average of a model's weights and statistics, held in a copy of the model."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model = copy.deepcopy(model)
        self._decay = decay

    def update(self, latest: Mapping[str, Tensor], updates: Tensor, allowed: Tensor) -> None:
        """latest: the tensors that training changes, by their keys in the state dict."""
        # A young average forgets faster, or a short run would end near its first weights.
        share = 1 - (updates / (updates + 9)).clamp(max=self._decay)
        own = self.model.state_dict(keep_vars=True)
        for key, value in latest.items():
            if value.is_floating_point():
                assign_if(allowed, own[key], own[key] + share * (value - own[key]))


def assign_if(condition: Tensor, target: Tensor, value: Tensor) -> None:
    target.copy_(torch.where(condition, value, target))
