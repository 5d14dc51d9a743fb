"""Run a step function as one compiled program, traced once for each set of input shapes."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tpu_detection.backend import front_end_of
from tpu_detection.backend.front_end import Module
from tpu_detection.backend.replaying import Replayer
from tpu_detection.core.input_listeners import note_inputs


class Program(Replayer):
    def __call__(self, *arguments: Any) -> Any:
        """Move the arguments to the device, report them to any open audit, and run. The result stays there."""
        note_inputs(arguments)
        return super().__call__(*pytree.tree_map_only(Tensor, lambda tensor: tensor.to(self.device), arguments))


def move_model(model: Module, device: torch.device) -> Module:
    """Move the model like `model.to(device)`, but compile nothing and keep shared weights shared."""
    first_names: dict[int, str] = {}
    owners = {
        name: first_names.setdefault(id(each), name) for name, each in model.named_parameters(remove_duplicate=False)
    }
    front_end_of(device).move_model(model, device)
    for name, owner in owners.items():  # Moving to a TPU gives each user of a shared weight a copy of its own.
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, model.get_parameter(owner))
    return model
