"""SGD and AdamW, written so that the device itself can skip a step.

torch.optim keeps its step count and learning rate on the host, which causes recompiles. It also cannot skip a step
without reading from the device.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from tpu_detection.backend import constant, runs_eagerly
from tpu_detection.config import OptimizerConfig
from tpu_detection.errors import InputError
from tpu_detection.models.detector import Detector

_ADAM_EPSILON = 1e-8
_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


class Group(NamedTuple):
    lr_scale: float
    weight_decay: float


def parameter_groups(model: Detector, settings: OptimizerConfig) -> dict[str, Group]:
    """Return each weight's learning rate scale and decay. A vector that is not a bias decays like a norm's weight."""
    backbone = set(model.backbone_parameters())
    if settings.backbone_lr_scale != 1 and not backbone:
        raise InputError(
            "optimizer.backbone_lr_scale is set, but the model has no `backbone`. Override backbone_parameters."
        )
    groups = {}
    for name, weight in model.named_parameters():
        path, _, own_name = name.rpartition(".")
        is_bias = own_name.endswith("bias") and weight.dim() == 1
        is_norm = isinstance(model.get_submodule(path), _NORMS) or (weight.dim() <= 1 and not is_bias)
        decays = settings.norm_weight_decay if is_norm else None, settings.bias_weight_decay if is_bias else None
        decay = next((each for each in decays if each is not None), settings.weight_decay)
        groups[name] = Group((settings.backbone_lr_scale if weight in backbone else 1) * model.rate_scale(name), decay)
    return groups


class Optimizer:
    """Updates the model's trainable `weights`. `saved` is a checkpoint's `state` to resume from."""

    def __init__(self, model: Detector, settings: OptimizerConfig, saved: Mapping[str, Tensor] | None) -> None:
        self.weights = weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._settings, self._groups = settings, parameter_groups(model, settings)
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
        """The number of steps taken, not counting those that were skipped."""
        return self.state["updates"][0]

    def update(self, gradients: Mapping[str, Tensor], norm: Tensor, lr: Tensor, allowed: Tensor) -> None:
        """Clip the gradients, whose global norm is `norm`, and apply them. Nothing changes unless `allowed`."""
        limit = self._settings.clip_norm
        scale = (limit / (norm + 1e-6)).clamp(max=1) if limit else None
        # Without momentum the fused SGD would leave our state unwritten.
        can_fuse = runs_eagerly(norm.device) and self._settings.momentum > 0
        can_fuse = can_fuse and all(map(_suits_fused_kernels, self.weights.values()))
        (self._update_fused if can_fuse else self._update_each)(gradients, scale, lr, allowed)
        self.state["updates"].add_(allowed.float())

    def _update_fused(self, gradients: Mapping[str, Tensor], scale: Tensor | None, lr: Tensor, allowed: Tensor) -> None:
        """Use torch's fused kernels for CPUs and GPUs, which pass over each weight once and can skip a step too."""
        settings, divisor = self._settings, None if scale is None else 1 / scale
        shared = {"fused": True, "maximize": False, "grad_scale": divisor, "found_inf": (~allowed).float()}
        gradients = _unshared(gradients)
        for group in {self._groups[name] for name in gradients}:
            names = [name for name in gradients if self._groups[name] == group]
            weights: list[Any] = [self.weights[name] for name in names]
            momenta: list[Any] = [self.state[f"momentum/{name}"] for name in names]
            own = [gradients[name] for name in names]
            options: dict[str, Any] = shared | {"lr": lr * group.lr_scale, "weight_decay": group.weight_decay}
            if settings.name == "adamw":
                squares, steps = [self.state[f"square/{n}"] for n in names], [self.updates.clone() for _ in names]
                options |= {"beta1": settings.momentum, "beta2": settings.beta2}
                adamw(weights, own, momenta, squares, [], steps, amsgrad=False, eps=_ADAM_EPSILON, **options)
            else:
                sgd(weights, own, momenta, momentum=settings.momentum, dampening=0, nesterov=False, **options)

    def _update_each(self, gradients: Mapping[str, Tensor], scale: Tensor | None, lr: Tensor, allowed: Tensor) -> None:
        """Update the weights one by one. What they share is computed once, as each op here is traced for them all."""
        settings = self._settings
        rates = {group: lr * constant(group.lr_scale, lr) for group in dict.fromkeys(self._groups.values())}
        unbiasing = [1 - constant(decay, lr) ** (self.updates + 1) for decay in (settings.momentum, settings.beta2)]
        rule = partial(self._adamw, unbiasing) if settings.name == "adamw" else self._sgd
        conditions = for_each_shape(allowed, gradients.values())
        for name, gradient in gradients.items():
            weight, condition = self.weights[name], conditions[gradient.shape]
            direction, moments = rule(name, weight, gradient if scale is None else gradient * scale)
            for key, value in moments.items():
                assign_if(condition, self.state[key], value)
            assign_if(condition, weight, weight - rates[self._groups[name]] * direction)

    def _sgd(self, name: str, weight: Tensor, gradient: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        key = f"momentum/{name}"
        velocity = self._decayed(name, gradient, weight).add(self.state[key], alpha=self._settings.momentum)
        return velocity, {key: velocity}

    def _adamw(
        self, unbiasing: list[Tensor], name: str, weight: Tensor, gradient: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        settings, moments = self._settings, {}

        def average(key: str, decay: float, value: Tensor) -> Tensor:
            moments[key] = (decay * self.state[key]).add(value, alpha=1 - decay)
            return moments[key]

        mean = average(f"momentum/{name}", settings.momentum, gradient) / unbiasing[0]
        square = average(f"square/{name}", settings.beta2, gradient * gradient) / unbiasing[1]
        return self._decayed(name, mean / (square.sqrt() + _ADAM_EPSILON), weight), moments

    def _decayed(self, name: str, direction: Tensor, weight: Tensor) -> Tensor:
        decay = self._groups[name].weight_decay
        return direction.add(weight, alpha=decay) if decay else direction


def for_each_shape(scalar: Tensor, tensors: Iterable[Tensor]) -> dict[torch.Size, Tensor]:
    """Broadcast `scalar` once to each of the tensors' shapes. torch_xla would trace six ops for every use of it."""
    return {shape: scalar.expand(shape) for shape in dict.fromkeys(each.shape for each in tensors)}


def total_norm(gradients: Sequence[Tensor]) -> Tensor:
    if runs_eagerly(gradients[0].device):  # This stores no squares.
        return nn.utils.get_total_norm(gradients)
    return torch.stack([(each * each).sum() for each in gradients]).sum().sqrt()


def _suits_fused_kernels(weight: Tensor) -> bool:
    return weight.dtype == torch.float32 and weight.is_contiguous()


def _unshared(gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Give each gradient contiguous memory of its own, which a fused kernel scales in place."""
    storages = Counter(each.untyped_storage().data_ptr() for each in gradients.values())
    return {
        name: (each if storages[each.untyped_storage().data_ptr()] == 1 else each.clone()).contiguous()
        for name, each in gradients.items()
    }


def assign_if(condition: Tensor, target: Tensor, value: Tensor) -> None:
    target.copy_(torch.where(condition, value, target))
