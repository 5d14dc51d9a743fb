"""The checks that every object passes, whatever format it came in."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from tpu_detection.core.records import Annotation, Box, Rle
from tpu_detection.core.rle import from_pixels
from tpu_detection.data import masks
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.pixels.images import upright
from tpu_detection.data.reading.parsing import EXPORT_AGAIN
from tpu_detection.data.reading.problems import WRONG_IMAGE, Fault, Problems, show_size
from tpu_detection.data.reading.raw_labels import DraftImage, DraftObject

OVERHANG = 2.0
"""Pixels by which rounding alone can put a box past the image's edge."""
_CLICK = 1.01
"""A box below this many square pixels is a click without a drag."""


class _Unusable(Fault):
    """An object that is dropped and counted, and does not stop training."""


@dataclass(frozen=True)
class ObjectChecker:
    labels: dict[str, int]
    keypoint_count: int
    set_has_masks: bool
    options: ReadOptions
    problems: Problems

    def annotations(self, image: DraftImage, size: tuple[int, int]) -> list[Annotation]:
        """Return the image's usable objects, in pixels of `size`."""
        kept = []
        for draft in image.objects:
            try:
                kept.append(self._annotation(_in_pixels(draft, size) if image.in_fractions else draft, image, size))
            except _Unusable as fault:
                self.problems.drop(fault, image.label_file, draft.record)
            except Fault as fault:
                self.problems.error(fault, image.label_file, draft.record)
        if repeats := len(kept) - len({(item.label, item.box, item.area) for item in kept}):
            twice = Fault("An object is labelled twice, and both were kept", "Delete one", f"{repeats} repeated")
            self.problems.warn(twice, image.label_file, image.record)
        return kept

    def _annotation(self, draft: DraftObject, image: DraftImage, size: tuple[int, int]) -> Annotation:
        segmentation = self._segmentation(draft, image, size)
        box = draft.box or (masks.mask_box(segmentation) if segmentation else _keypoint_box(draft))
        self._check_box(box, draft, image, size)
        if not segmentation and self.options.boxes_as_masks:
            segmentation = [masks.box_polygon(_clipped(box, size))]
        area = draft.area or (segmentation and masks.mask_area(segmentation, *size))
        if segmentation and not area:
            raise _Unusable("An object whose mask covers no pixel was dropped", "Redraw or delete it")
        return Annotation(
            label=self.labels[draft.name],
            box=box,
            area=area or (box[2] - box[0]) * (box[3] - box[1]),
            segmentation=segmentation,
            keypoints=self._keypoints(draft),
            crowd=draft.crowd and not self.options.crowds_as_objects,
        )

    def _segmentation(
        self, draft: DraftObject, image: DraftImage, size: tuple[int, int]
    ) -> list[np.ndarray] | Rle | None:
        if not draft.segmentation:
            return None
        if isinstance(draft.segmentation, dict):
            if (own := tuple(draft.segmentation["size"])) != size:
                detail = f"the mask is {show_size(own)}, the image {show_size(size)}"
                raise Fault("A mask's size is not its image's", WRONG_IMAGE, detail)
            draft.area = draft.area if masks.mask_area(draft.segmentation, *size) else None
            return draft.segmentation
        polygons: list[np.ndarray] = []
        for polygon in draft.segmentation:
            if len(polygon) < 6:
                fault = _Unusable("A polygon of under three points was dropped", "Redraw or delete it")
                # Among masks, an object that is left without one would turn the set into one of boxes.
                if polygon is draft.segmentation[-1] and not polygons and (self.set_has_masks or not draft.box):
                    raise _Unusable("An object whose polygon has under three points was dropped", fault.remedy)
                self.problems.warn(fault, image.label_file, draft.record)
            elif len(polygon) % 2:
                raise Fault("A polygon has an x without a y", EXPORT_AGAIN, f"{len(polygon)} numbers")
            else:
                masks.check_reach(polygon, size)
                polygons.append(polygon)
        return polygons or None

    def _check_box(self, box: Box, draft: DraftObject, image: DraftImage, size: tuple[int, int]) -> None:
        x1, y1, x2, y2 = box
        height, width = size
        is_click = (x2 - x1) * (y2 - y1) < _CLICK and not self.options.early_rules
        if 0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height and not is_click:
            return
        detail = f"from ({x1:g}, {y1:g}) to ({x2:g}, {y2:g}) on {show_size(size)}"
        if x2 < x1 or y2 < y1:
            raise Fault("A box has a negative width or height", EXPORT_AGAIN, detail)
        if x2 == x1 or y2 == y1:
            raise _Unusable("An object with a zero-area box was dropped", "Redraw or delete it", detail)
        if is_click:
            raise _Unusable("A stray click, a box of one pixel or less, was dropped", "Redraw or delete it", detail)
        if x1 >= width or y1 >= height or x2 <= 0 or y2 <= 0:
            raise _Unusable("An object that lies outside its image was dropped", WRONG_IMAGE, detail)
        if overhang(box, size) > 4 * max(size):
            raise Fault("A box reaches far outside its image", WRONG_IMAGE, detail)
        if overhang(box, size) > OVERHANG:
            fault = Fault("A box reaches past its image's edge, and was kept", WRONG_IMAGE, detail)
            self.problems.warn(fault, image.label_file, draft.record)

    def _keypoints(self, draft: DraftObject) -> np.ndarray | None:
        if not self.keypoint_count:
            return None
        if draft.keypoints is None:
            return np.zeros((self.keypoint_count, 3))
        if len(draft.keypoints) != self.keypoint_count:
            detail = f"{len(draft.keypoints)}, not {self.keypoint_count}"
            raise Fault("An object has another number of keypoints than the set", EXPORT_AGAIN, detail)
        if not set(visibility := draft.keypoints[:, 2].tolist()) <= {0, 1, 2}:
            remedy = "Use 0 for unlabelled, 1 for hidden and 2 for visible"
            raise Fault("A keypoint's visibility is not 0, 1 or 2", remedy, f"{set(visibility) - {0, 1, 2}}")
        return draft.keypoints


def overhang(box: Box, size: tuple[int, int]) -> float:
    return max(-box[0], -box[1], box[2] - size[1], box[3] - size[0])


def turn_upright(annotation: Annotation, stored: tuple[int, int], orientation: int) -> Annotation:
    """Move a label that was drawn on the stored pixels of an image with EXIF orientation 5 to 8."""
    height, width = stored

    def turn(flat: np.ndarray) -> np.ndarray:
        x, y = flat.reshape(-1, 2).T
        return np.stack([height - y if orientation in (6, 7) else y, width - x if orientation >= 7 else x], 1)

    segmentation, keypoints = annotation.segmentation, annotation.keypoints
    if isinstance(segmentation, dict):
        pixels = upright(Image.fromarray(masks.rle_pixels(segmentation)), orientation)
        segmentation = from_pixels(np.asarray(pixels))
    elif segmentation:
        segmentation = [turn(polygon).ravel() for polygon in segmentation]
    if keypoints is not None:
        keypoints = np.hstack([turn(keypoints[:, :2]) * (keypoints[:, 2:] > 0), keypoints[:, 2:]])
    box = masks.mask_box([turn(np.array(annotation.box)).ravel()])
    return replace(annotation, box=box, segmentation=segmentation, keypoints=keypoints)


def _in_pixels(draft: DraftObject, size: tuple[int, int]) -> DraftObject:
    height, width = size
    if draft.box:
        x1, y1, x2, y2 = draft.box
        draft.box = (x1 * width, y1 * height, x2 * width, y2 * height)
    if isinstance(draft.segmentation, list):
        draft.segmentation = [(flat.reshape(-1, 2) * (width, height)).ravel() for flat in draft.segmentation]
    if draft.keypoints is not None:
        draft.keypoints = draft.keypoints * (width, height, 1)
    return draft


def _clipped(box: Box, size: tuple[int, int]) -> Box:
    return max(box[0], 0), max(box[1], 0), min(box[2], size[1]), min(box[3], size[0])


def _keypoint_box(draft: DraftObject) -> Box:
    if draft.keypoints is None or not (labelled := draft.keypoints[:, 2] > 0).any():
        raise Fault("An object has no box, mask or keypoints", EXPORT_AGAIN)
    return masks.mask_box([draft.keypoints[labelled, :2].ravel()])
