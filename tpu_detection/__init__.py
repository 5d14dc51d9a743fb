"""torchvision's detectors with static shapes, so that they compile once on a TPU."""

import sys

import lazy_loader

from tpu_detection.moved import MovedModules

__version__ = "0.1.0"

# The names in __init__.pyi load on first use, since torch takes seconds to import and `--help` should not wait for it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

sys.meta_path.append(MovedModules())
