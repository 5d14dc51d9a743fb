"""One image's detections."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image

from tpu_detection.core.canvas import Size
from tpu_detection.core.records import Detection, KeypointSchema
from tpu_detection.core.rle import crop_of
from tpu_detection.data.pixels.bands import Ranges, to_picture
from tpu_detection.errors import InputError
from tpu_detection.evaluation.drawing import draw
from tpu_detection.inference.frames import Frame

if TYPE_CHECKING:
    import supervision

_SHOWN_SIDE = 1024


@dataclass(frozen=True, repr=False, eq=False)
class Prediction:
    """A prediction holds one image's N detections, best first, in pixels of the upright image."""

    size: Size
    """The image's height and width."""
    classes: Sequence[str]
    """The names of the model's labels 1, 2 and so on."""
    _frame: Frame
    _detections: Sequence[Detection]
    _has_masks: bool = False
    _schema: KeypointSchema | None = None
    _ranges: Ranges | None = None

    @property
    def path(self) -> Path | None:
        """The image's file, or None if it was passed in memory."""
        return self._frame.path

    @property
    def frame(self) -> int | None:
        """The number, from 0, of a video's frame or of one of a TIFF's several pages."""
        return self._frame.number

    @property
    def seconds(self) -> float | None:
        """The time of a video's frame, or None for a still image."""
        return self._frame.seconds

    @property
    def detections(self) -> Sequence[Detection]:
        """One record for each object, with its mask still run-length encoded."""
        return self._detections

    @property
    def boxes(self) -> np.ndarray:
        """The boxes, as [N, 4] of x1, y1, x2, y2."""
        return np.array([each.box for each in self._detections], np.float32).reshape(-1, 4)

    @property
    def scores(self) -> np.ndarray:
        return np.array([each.score for each in self._detections], np.float32)

    @property
    def labels(self) -> np.ndarray:
        """The class of each detection, counted from 1."""
        return np.array([each.label for each in self._detections], np.int64)

    @property
    def names(self) -> np.ndarray:
        return np.array(self.classes)[self.labels - 1]

    @property
    def masks(self) -> np.ndarray | None:
        """The masks as [N, height, width] bool, decoded at each access, or None for a model without masks."""
        if not self._has_masks:
            return None
        masks = np.zeros((len(self), *self.size), bool)
        for mask, each in zip(masks, self._detections, strict=True):
            pixels, top, left = crop_of(each.mask or {})
            mask[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        return masks

    @property
    def keypoints(self) -> np.ndarray | None:
        """The keypoints as [N, K, 3] of x, y and score, or None for a model without keypoints."""
        if self._schema is None:
            return None
        return np.array([each.keypoints for each in self._detections]).reshape(-1, len(self._schema.names), 3)

    def draw(self) -> Image.Image:
        """Draw the detections on the image. If that came from a file, it is read again."""
        return draw(to_picture(self._frame.stored(), self._ranges), self._detections, self.classes, self._schema)

    def to_supervision(self) -> "supervision.Detections":
        """Convert to supervision's type, with `labels` as `class_id` and `names` as `data["class_name"]`."""
        try:
            import supervision
        except ImportError as error:
            raise InputError("to_supervision needs supervision. Run: pip install supervision") from error
        return supervision.Detections(self.boxes, self.masks, self.scores, self.labels, data={"class_name": self.names})

    def __getitem__(self, chosen: Any) -> "Prediction":
        """Return a prediction with only some detections: those of a boolean mask, of indices, of a slice or of one."""
        if not isinstance(chosen, slice):
            chosen = np.asarray(chosen.detach().cpu() if isinstance(chosen, torch.Tensor) else chosen)
            if chosen.ndim > 1 or (chosen.size and chosen.dtype.kind not in ("biu" if chosen.ndim else "iu")):
                raise TypeError(
                    "Index a Prediction with a boolean mask, indices or a slice, as in found[found.scores > 0.8]. "
                    "Its arrays are attributes, such as found.boxes."
                )
            chosen = chosen.reshape(-1) if chosen.size or chosen.dtype == bool else slice(0)
        return replace(self, _detections=[self._detections[index] for index in np.arange(len(self))[chosen]])

    def __len__(self) -> int:
        return len(self._detections)

    def __repr__(self) -> str:
        names, counts = np.unique(self.names, return_counts=True)
        found = ", ".join(f"{count} {str(name)!r}" for name, count in zip(names, counts, strict=True))
        return f"<Prediction for {self._frame.name}: {found or 'nothing'}>"

    def _repr_png_(self) -> bytes:
        """Return the picture that a notebook shows."""
        picture, encoded = self.draw(), io.BytesIO()
        picture.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE))
        picture.save(encoded, "PNG")
        return encoded.getvalue()
