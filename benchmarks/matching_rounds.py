"""Count the rounds that Hungarian matching takes on real images, which `tpu-detection compile` has to charge for.

    python benchmarks/matching_rounds.py hf://facebook/detr-resnet-50 tiny_coco
    python benchmarks/matching_rounds.py d_fine tiny_coco

The model is a checkpoint, or a name for random weights. A batch of 8 takes as many rounds as its slowest problem.
"""

import statistics
from unittest import mock

import torch
from harness import command_line
from torchvision.transforms.functional import to_tensor

import tpu_detection
from tpu_detection.backend.kernels import assignment
from tpu_detection.config import DataConfig, parse_config
from tpu_detection.config.families.registry import MODELS
from tpu_detection.data.for_training import Needs, from_files
from tpu_detection.data.pixels.images import load_image
from tpu_detection.models.build import build_model

BATCH = 8


@torch.no_grad()
def main(source: str, data: str) -> None:
    split = from_files(data, Needs(DataConfig(), "box")).val
    torch.manual_seed(0)
    if source in MODELS:
        config = parse_config({"model": {"name": source}}, "the model")
        model = build_model(config, len(split.classes) + 1)
        model.class_names = ["", *split.classes]
    else:
        model = tpu_detection.load(source)
    labels = torch.tensor([0, *(model.class_names.index(name) for name in split.classes)])

    rounds, objects = [], []
    for record in split.records:
        kept = [each for each in record.annotations if not each.crowd]
        boxes = torch.tensor([each.box for each in kept]).view(-1, 4)
        target = {"boxes": boxes, "labels": labels[[each.label for each in kept]]}
        with mock.patch.object(assignment, "next_round", wraps=assignment.next_round) as counted:
            model.train()([to_tensor(load_image(record.path))], [target])
        rounds.append(counted.call_count)
        objects.append(len(kept))
    batches = [max(rounds[start : start + BATCH]) for start in range(0, len(rounds), BATCH)]
    print(f"{len(rounds)} images with {statistics.mean(objects):.1f} objects on average, {max(objects)} at most")
    print(f"{len(batches)} batches: {statistics.mean(batches):.0f} rounds on average, {max(batches)} at most")


if __name__ == "__main__":
    command_line(main)
