"""What a front end provides so that a step is traced once and then replayed. `replaying` decides when."""

import atexit
import shutil
import tempfile
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor
from torch.utils import _pytree as pytree


class Replay(Protocol):
    """A traced step. Its variables are the tensors among its arguments, and then its state."""

    def is_same(self, other: Any) -> bool:
        """Whether another trace of the same step has the same ops and constants."""

    def run(self, variables: list[Tensor]) -> Any:
        """Run it on new values, with no tracing. It updates the state in place."""


class Trace(Protocol):
    """One call that has been traced. Exactly one of the two `run` methods finishes it."""

    left_device: bool
    """Whether it read a value from the device, so that it is not one program."""

    def replay(self) -> Replay: ...

    def run(self, replay: Any, *, once: bool) -> Any:
        """replay: this trace's own, or an earlier one that is the same. once: whether it is dropped afterwards."""

    def run_unreplayed(self) -> Any: ...


class Tracer(Protocol):
    def prepare(self, variables: list[Tensor]) -> None:
        """Called before each trace and each replay."""

    def trace(self, arguments: Any, variables: list[Tensor]) -> Trace: ...


def tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, Tensor)]


def with_tensors(nest: Any, tensors: Any) -> Any:
    """The nest with others in place of its tensors, and of each leaf that is the class `Tensor`."""
    given = iter(tensors)
    return pytree.tree_map(lambda leaf: next(given) if leaf is Tensor or isinstance(leaf, Tensor) else leaf, nest)


def without_tensors(nest: Any) -> Any:
    """The nest's structure, with the class `Tensor` where each tensor was."""
    return pytree.tree_map_only(Tensor, lambda _: Tensor, nest)


def new_program_folder() -> Path | None:
    """It lasts as long as the process. A machine without room for one goes without."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="tpu-detection-programs-"))
    except OSError:
        return None
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
