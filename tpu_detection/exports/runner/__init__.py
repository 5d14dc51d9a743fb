"""Run a `litert` export with only NumPy, Pillow and a LiteRT interpreter. Each such export holds a copy.

from runner import Detector, paste_mask
for found in Detector().detect(Image.open("photo.jpg")): ...
"""

from .detector import Detector, Found
from .heads import paste_mask

__all__ = ["Detector", "Found", "paste_mask"]
