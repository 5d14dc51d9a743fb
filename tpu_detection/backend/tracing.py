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
        """True if another trace of the same step has the same ops and constants."""

    def run(self, variables: list[Tensor]) -> Any:
        """Run the step on new values without tracing, and update the state in place."""


class Trace(Protocol):
    """One call that has been traced. Exactly one of the two `run` methods finishes it."""

    left_device: bool
    """True if the call read a value from the device, and so is not one program."""

    def replay(self) -> Replay: ...

    def run(self, replay: Any, *, once: bool) -> Any:
        """Finish the call with this trace's replay or an identical earlier one. If `once`, it is not used again."""

    def run_unreplayed(self) -> Any: ...


class Tracer(Protocol):
    def prepare(self, variables: list[Tensor]) -> None:
        """Called before each trace and each replay."""

    def trace(self, arguments: Any, variables: list[Tensor]) -> Trace: ...


def tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, Tensor)]


def with_tensors(nest: Any, tensors: Any) -> Any:
    """Return the pytree with `tensors` in place of its own tensors, and of any leaf that is the class `Tensor`."""
    given = iter(tensors)
    return pytree.tree_map(lambda leaf: next(given) if leaf is Tensor or isinstance(leaf, Tensor) else leaf, nest)


def without_tensors(nest: Any) -> Any:
    """Return the pytree's structure, with the class `Tensor` where each tensor was."""
    return pytree.tree_map_only(Tensor, lambda _: Tensor, nest)


def new_program_folder() -> Path | None:
    """Make a temporary folder that lasts as long as the process, or return None if that fails."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="tpu-detection-programs-"))
    except OSError:
        return None
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
