"""The tensors that a model's own forward pass may change: its buffers, and weights that it keeps from the optimiser."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torchvision.ops import FrozenBatchNorm2d

from tpu_detection.errors import InputError
from tpu_detection.training.optimizer import assign_if


class Buffers:
    """Lets a step undo its changes to them. Writes through `.data` leave no trace, so each is taken to change.

    accumulates: whether an update takes several calls, all of which a skipped step undoes.
    """

    def __init__(self, model: nn.Module, accumulates: bool) -> None:
        self._places = {
            f"{prefix}.{name}".lstrip("."): (module, name, tensor)
            for prefix, module in model.named_modules()
            for name, tensor in _own_tensors(module).items()
        }
        self.tensors = {key: tensor for key, (_, _, tensor) in self._places.items() if tensor is not None}
        self.statistics = {
            key
            for key, tensor in self.tensors.items()
            if isinstance(self._places[key][0], _NormBase) and tensor.is_floating_point()
        }
        """The running means and variances of norms."""
        # With an axis more, since torch_xla makes a program to upload a scalar.
        kept = self.tensors if accumulates else {}
        self.at_last_update = {key: each.cpu()[None].clone().to(each.device) for key, each in kept.items()}

    def snapshot(self) -> dict[str, Tensor]:
        """What a skipped step goes back to. Take it before the forward pass."""
        if self.at_last_update:
            return {key: each[0] for key, each in self.at_last_update.items()}
        return {key: each.clone() for key, each in self.tensors.items()}

    def settle(self, snapshot: dict[str, Tensor], sound: Tensor, last: Tensor) -> None:
        """After the backward pass, keep the changes if the step is `sound`. last: whether the update ends here."""
        self._take_assignments()
        for key, tensor in self.tensors.items():
            assign_if(~sound, tensor, snapshot[key])
        for key, kept in self.at_last_update.items():
            assign_if(last, kept, self.tensors[key][None])

    def _take_assignments(self) -> None:
        """`self.total = self.total + 1` puts a new tensor in the model, but a compiled step knows only the first."""
        for key, (module, name, tensor) in self._places.items():
            if (new := getattr(module, name)) is tensor:
                continue
            alike = new is not None and tensor is not None and new.shape == tensor.shape
            if tensor is not None and alike and torch.can_cast(new.dtype, tensor.dtype):
                setattr(module, name, tensor.copy_(new))
            elif name not in module._non_persistent_buffers_set:
                raise InputError(
                    f"Training gives the buffer {key} another shape or type, so no checkpoint would fit the model. "
                    "Register it with its final shape and type or, if it is a cache, with persistent=False."
                )


def _own_tensors(module: nn.Module) -> dict[str, Tensor | None]:
    """torch's layers never change a weight themselves, and a frozen norm changes nothing."""
    if type(module) is FrozenBatchNorm2d:
        return {}
    weights = () if type(module).__module__.startswith("torch.") else module.named_parameters(recurse=False)
    return module._buffers | {name: weight for name, weight in weights if not weight.requires_grad}
