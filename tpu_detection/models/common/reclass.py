"""Give a module another class, which is how torchvision's models become ours and back."""

import copy
from typing import TypeVar

from torch import nn

Module = TypeVar("Module", bound=nn.Module)


def with_class(module: nn.Module, cls: type[Module]) -> Module:
    """Return a module of another class with the same attributes and children."""
    converted = cls.__new__(cls)
    vars(converted).update(
        {key: copy.copy(value) if isinstance(value, dict) else value for key, value in vars(module).items()}
    )
    return converted
