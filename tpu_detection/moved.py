"""Keep the old names of moved modules importable, where a release's pickles hold those names."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_NEW_NAMES = {
    "models.box_coder": "models.common.box_coder",
    "models.custom": "config.families.custom",
    "models.detr.options": "config.families.detr",
    "models.generalized_rcnn": "models.rcnn.model",
    "models.matcher": "models.common.matcher",
    "models.rcnn.options": "config.families.rcnn",
    "models.roi_heads": "models.rcnn.roi_heads",
    "models.rpn": "models.rcnn.rpn",
    "models.sampler": "models.rcnn.sampler",
    "structures": "core.structures",
}
_MODULES = {f"{__package__}.{old}": f"{__package__}.{new}" for old, new in _NEW_NAMES.items()}


class MovedModules:
    """An import hook that answers an old name with the module under its new one."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_MODULES[module.__name__])
