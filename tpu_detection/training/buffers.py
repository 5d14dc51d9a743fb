"""The tensors that a model's forward pass may change: its buffers, and weights that the optimiser does not train."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torchvision.ops import FrozenBatchNorm2d

from tpu_detection.errors import InputError
from tpu_detection.training.optimizer import assign_if


class Buffers:
    """Lets a skipped step undo its changes to these tensors. All are restored, as writes to `.data` cannot be seen.

    accumulates: True if an update takes several micro-batches, all of which a skipped step undoes.
    """

    def __init__(self, model: nn.Module, accumulates: bool) -> None:
        self._places = {
            f"{prefix}.{name}".lstrip("."): (module, name, tensor)
            for prefix, module in model.named_modules()
            for name, tensor in _mutable_tensors(module).items()
        }
        self.tensors = {key: tensor for key, (_, _, tensor) in self._places.items() if tensor is not None}
        self.statistics = {
            key
            for key, tensor in self.tensors.items()
            if isinstance(self._places[key][0], _NormBase) and tensor.is_floating_point()
        }
        """The names of the running means and variances of normalisation layers."""
        # The extra axis is for torch_xla, which would compile a program to upload a scalar.
        kept = self.tensors if accumulates else {}
        self.at_last_update = {key: each.cpu()[None].clone().to(each.device) for key, each in kept.items()}

    def snapshot(self) -> dict[str, Tensor]:
        """Return the values that a skipped step restores. Call it before the forward pass."""
        if self.at_last_update:
            return {key: each[0] for key, each in self.at_last_update.items()}
        return {key: each.clone() for key, each in self.tensors.items()}

    def commit_or_undo(self, snapshot: dict[str, Tensor], is_finite: Tensor, last: Tensor) -> None:
        """Keep the step's changes if `is_finite`, or else undo them. `last` is true in an update's last micro-batch."""
        self._copy_reassigned()
        for key, tensor in self.tensors.items():
            assign_if(~is_finite, tensor, snapshot[key])
        for key, kept in self.at_last_update.items():
            assign_if(last, kept, self.tensors[key][None])

    def _copy_reassigned(self) -> None:
        """Turn `self.total = self.total + 1` into an in-place write, as a compiled step knows only the old tensor."""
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


def _mutable_tensors(module: nn.Module) -> dict[str, Tensor | None]:
    """Return what the module may change. torch's layers never change a weight, and a frozen norm changes nothing."""
    if type(module) is FrozenBatchNorm2d:
        return {}
    weights = () if type(module).__module__.startswith("torch.") else module.named_parameters(recurse=False)
    return module._buffers | {name: weight for name, weight in weights if not weight.requires_grad}
