"""Score a model on labelled images."""

import os
from collections.abc import Sequence

from torch import nn

from tpu_detection.data.options import ReadOptions
from tpu_detection.data.reading.merging import Place
from tpu_detection.evaluation.metrics import score
from tpu_detection.inference.model_outcome import model_outcome


def evaluate(
    model: nn.Module | str | os.PathLike[str],
    data: Place | Sequence[Place],
    *,
    classes: Sequence[str] | None = None,
    split: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    max_detections: int | None = None,
    save_results: str | os.PathLike[str] | None = None,
    options: ReadOptions | None = None,
    tile: int | None = None,
    pixel_range: Sequence[float] | None = None,
) -> dict[str, float]:
    """Score a model on one or more data sets with COCO's metrics, from 0 to 100. Classes are matched by name.

    model: a run folder, an export, or a model, which is moved to the device. One that has not been through `train`
        or `load` needs `classes`, the names of labels 1, 2 and so on.
    split: by default the validation split, or else all images, without those that the model was trained on.
    max_detections: how many of a class count in an image. By default COCO's 100, or more if the labels need it.
    tile: the side of the overlapping tiles to detect in. By default that of training, or one that keeps its
        scale where the objects would vanish; 0 takes each image whole.
    pixel_range: the values of black and white in images of over 8 bits. By default those of training.
    """
    outcome = model_outcome(
        model,
        data,
        classes=classes,
        split=split,
        device=device,
        precision=precision,
        max_detections=max_detections,
        save_results=save_results,
        options=options,
        tile=tile,
        pixel_range=pixel_range,
    )
    return score(outcome.truth, outcome.detections, outcome.tasks, max_detections).summary
