"""Train the stock model on a config's recipe, on the CPU, to compare its AP with that of `tpu-detection train`.

    python benchmarks/stock_training.py pennfudan_retinanet_r18 PennFudanPed

It starts from the same weights and sees the images in the same order, whole and with whole masks. Resizing, padding,
the model and its losses are torchvision's or transformers', and the optimiser and the EMA are PyTorch's. It supports
boxes and masks, and augments only with horizontal flips.
"""

import json
from dataclasses import replace
from typing import Any

import torch
from harness import command_line
from torch import Tensor
from torch.optim.swa_utils import AveragedModel
from torchvision.ops import box_convert
from torchvision.transforms.functional import to_tensor
from torchvision.transforms.v2.functional import horizontal_flip_bounding_boxes
from torchvision.tv_tensors import BoundingBoxFormat

import tpu_detection
from tpu_detection.config import Config, parse_config
from tpu_detection.core import rle
from tpu_detection.core.records import Detection
from tpu_detection.data.for_training import Needs, from_files
from tpu_detection.data.loading.batch_order import BatchOrder
from tpu_detection.data.loading.examples import Example
from tpu_detection.data.pixels.images import load_image
from tpu_detection.data.training_data import TrainingData
from tpu_detection.evaluation.metrics import score
from tpu_detection.models.build import build_model
from tpu_detection.models.detector import Detector
from tpu_detection.models.detr.base import SetDetector
from tpu_detection.models.transfer import transfer
from tpu_detection.runs.saved_model import open_saved
from tpu_detection.training import schedule
from tpu_detection.training.optimizer import parameter_groups
from tpu_detection.training.planning.plan import training_canvases

_FIELDS = ("labels", "boxes", "scores")


class Transformers(torch.nn.Module):
    """A model of transformers and its image processor, called as torchvision's models are."""

    def __init__(self, ours: SetDetector) -> None:
        from tpu_detection.models.detr.processor import processor_for

        super().__init__()
        self.stock = tpu_detection.to_transformers(ours)
        self.processor = processor_for(ours.config.model_type, ours.inputs, ours.resize_rule)

    def forward(self, images: list[Tensor], targets: list[dict[str, Tensor]] | None = None) -> Any:
        inputs = self.processor(images, do_rescale=False, return_tensors="pt")
        if targets is None:
            sizes = [each.shape[1:] for each in images]
            found = self.processor.post_process_object_detection(self.stock(**inputs), 0.0, sizes)
            return [each | {"labels": each["labels"] + 1} for each in found]
        labels = [
            {
                "boxes": box_convert(target["boxes"], "xyxy", "cxcywh") / torch.tensor(image.shape[:0:-1] * 2),
                "class_labels": target["labels"] - 1,
            }
            for image, target in zip(images, targets, strict=True)
        ]
        return {"loss": self.stock(**inputs, labels=labels).loss}


def initial_model(config: Config, data: TrainingData) -> Detector:
    torch.manual_seed(config.train.seed)
    model = build_model(config, len(data.train.classes) + 1)
    if place := config.model.weights_place:
        weights = open_saved(place, to_train=True)
        transfer(model, weights.state, weights.source, weights.classes, data.train.classes)
    return model


def as_item(example: Example, flip: bool) -> tuple[Tensor, dict[str, Tensor]]:
    """Return an image and its target as a Dataset for torchvision would."""
    image, boxes = example.image / 255, example.boxes
    target = {"boxes": boxes, "labels": example.labels}
    if example.masks is not None:
        target["masks"] = torch.zeros(len(boxes), *image.shape[1:], dtype=torch.uint8)
        for whole, crop in zip(target["masks"], example.masks, strict=True):
            height, width = crop.pixels.shape
            whole[crop.top : crop.top + height, crop.left : crop.left + width] = torch.tensor(crop.pixels)
    if not flip:
        return image, target
    target["boxes"] = horizontal_flip_bounding_boxes(boxes, BoundingBoxFormat.XYXY, (image.shape[1], image.shape[2]))
    return image.flip(-1), target | ({"masks": target["masks"].flip(-1)} if "masks" in target else {})


def train(config: Config, data: TrainingData) -> torch.nn.Module:
    canvases = training_canvases(config, data)
    settings, size = config.optimizer, config.train.batch_size
    ours = initial_model(config, data)
    model = Transformers(ours) if isinstance(ours, SetDetector) else tpu_detection.to_torchvision(ours)
    groups = parameter_groups(ours, settings)
    weights = [
        {"params": [each], **groups[name.removeprefix("stock.").removeprefix("model.")]._asdict()}
        for name, each in model.train().named_parameters()
    ]
    if settings.name == "adamw":
        optimizer: torch.optim.Optimizer = torch.optim.AdamW(weights, betas=(settings.momentum, settings.beta2))
    else:
        optimizer = torch.optim.SGD(weights, momentum=settings.momentum)

    def follow(mean: Tensor, latest: Tensor, count: Tensor | int) -> Tensor:
        return mean.lerp(latest, 1 - min(settings.ema or 0, float((count + 1) / (count + 10))))

    average = AveragedModel(model, avg_fn=follow)
    order = BatchOrder(canvases, size, config.train.seed)
    for step in range(schedule.total_steps(config, order.steps_per_epoch)):
        examples = [data.read(data.train.records[index]) for index in order.batch(step).indices]
        items = [as_item(each, bool(torch.rand(()) < config.augment.horizontal_flip)) for each in examples]
        images, targets = map(list, zip(*items, strict=True))
        for group in optimizer.param_groups:
            group["lr"] = schedule.learning_rate(config, step, order.steps_per_epoch) * group["lr_scale"]
        optimizer.zero_grad()
        torch.stack(list(model(images, targets).values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm or torch.inf)
        optimizer.step()
        if settings.ema:
            average.update_parameters(model)
    return (average.module if settings.ema else model).eval()


def train_and_score(config: Config, folder: str) -> dict[str, Any]:
    data = from_files(folder, Needs(config.data, config.model.task))
    model, detections = train(config, data), {}
    for record in data.val.records:
        with torch.no_grad():
            (found,) = model([to_tensor(load_image(record.path))])
        rows = [Detection(*row) for row in zip(*(found[key].tolist() for key in _FIELDS), strict=True)]
        if "masks" in found:
            masks = (rle.from_pixels(each[0].numpy() > 0.5) for each in found["masks"])
            rows = [replace(row, mask=mask) for row, mask in zip(rows, masks, strict=True)]
        detections[record.image_id] = [row for row in rows if row.label]
    return score(data.val, detections, ["box", "mask"] if data.task == "mask" else ["box"], 100).summary


def main(recipe: str, folder: str, *, seed: int = 0) -> None:
    plan = tpu_detection.train(folder, config=recipe, seed=seed, device="cpu", dry_run=True)
    print(json.dumps(train_and_score(parse_config(plan["config"], recipe), folder)))


if __name__ == "__main__":
    command_line(main)
