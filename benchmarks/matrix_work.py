"""Count the matmul work of an R-CNN's step on a TPU on a data set, beside what stock torchvision needs.

    python benchmarks/matrix_work.py maskrcnn_resnet50_fpn instances_train2017.json [--predict]

The figures are billions of multiply-adds (GMAC) for the average image, in matmuls and convolutions. They are counts,
not timings, and leave out work on vectors, such as matching and softmax. It needs no XLA.
"""

import json
import math
import random
import statistics
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from harness import command_line
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

import tpu_detection
from tpu_detection.config import Config
from tpu_detection.core.canvas import Size, round_up
from tpu_detection.core.canvas_search import best_canvases
from tpu_detection.inference.batching import photo_canvases
from tpu_detection.inference.chunked_heads import CHUNK_SLOTS, ChunkedHeads, can_chunk
from tpu_detection.models.rcnn.scene import first_slots
from tpu_detection.runtime.device import described_slice
from tpu_detection.runtime.offline.matmuls import Work, count_matmuls, without_values
from tpu_detection.training.blank_step import BlankStep, blank_batch

BATCH, DEVICE = 8, described_slice("v5e-1")
PLANNED_CANVASES, PLANNED_ROIS_PER_OBJECT = 6, 3
STOCK_POSITIVES_PER_OBJECT = 11
"""A trained model has about that many on Penn-Fudan."""
STOCK_RATIO_GROUPS = [2 ** (third / 3) for third in range(-3, 4)]
"""torchvision's recipes make each batch of images whose aspect ratios lie between the same two of these."""


class Image(NamedTuple):
    size: Size
    """After resizing."""
    objects: int


def read_images(annotations: Path, config: Config) -> list[Image]:
    document, objects = json.loads(annotations.read_text()), defaultdict(list)
    for each in document["annotations"]:
        if not each.get("iscrowd"):
            objects[each["image_id"]].append(each.get("num_keypoints", 0))
    return [
        Image(config.model.inputs.resized((each["height"], each["width"])), len(objects[each["id"]]))
        for each in document["images"]
        if sum(objects[each["id"]]) >= (config.data.min_visible_keypoints or 0)
    ]


def training_work(config: Config, images: Sequence[Image]) -> Iterator[Work]:
    """Yield each image's share of a step, on the canvases and head slots that a long run would get."""
    inputs = config.model.inputs
    sizes = [each.size for each in images]
    canvases = config.data.canvases or best_canvases(sizes, PLANNED_CANVASES, inputs.multiple)
    if (slots := config.train.head_slots) is None:
        slots = round_up(math.ceil(PLANNED_ROIS_PER_OBJECT * statistics.mean(each.objects for each in images)), 8)
    print(f"Canvases: {canvases}. Head slots: {slots}.")
    step = BlankStep(config.updated(train={"head_slots": slots}), DEVICE, BATCH)
    counts = Counter(inputs.canvas(each.size, canvases) for each in images)
    for work, count in zip(step.training_work(list(counts)), counts.values(), strict=True):
        yield from [Counter({stage: total // BATCH for stage, total in work.items()})] * count


def prediction_work(config: Config, images: Sequence[Image]) -> Iterator[Work]:
    """Yield the work of `predict` for each image, if it detects the labelled objects."""
    inputs, model = config.model.inputs, new_model(config)
    if not can_chunk(model):
        raise SystemExit("--predict needs a Mask R-CNN or Keypoint R-CNN that keeps many detections.")
    step, chunks = ChunkedHeads(model, DEVICE), defaultdict(list)
    for each in images:
        canvas = inputs.canvas(each.size, config.data.canvases or photo_canvases(inputs))
        chunks[canvas].append(math.ceil(min(each.objects, model.outputs.max_detections) / CHUNK_SLOTS))
    print(f"Canvases: {sorted(chunks)}.")

    for canvas, counts in chunks.items():
        batch = blank_batch(config, "infer", 1, canvas)[0]
        with without_values():
            boxes, (found, maps) = count_matmuls(partial(step.compute_boxes, batch))
            heads, _ = count_matmuls(partial(step.compute_heads, batch, maps, first_slots(found, CHUNK_SLOTS)))
        yield from (sum([heads] * count, boxes) for count in counts)


def stock_work(config: Config, images: Sequence[Image], predict: bool) -> Iterator[Work]:
    """Yield what torchvision's layers need for each image. Its RoIAlign has no matmuls."""
    model = tpu_detection.to_torchvision(new_model(config)).to("meta").train(not predict)
    heads, task, channels = model.roi_heads, config.model.task, model.backbone.out_channels

    def count(layers: Any, *shape: int, is_input: bool = False) -> int:
        with FlopCounterMode(display=False) as counter:
            results = layers(torch.empty(1, *shape, device="meta", requires_grad=not is_input))
            if not predict:
                torch.stack([each.sum() for each in pytree.tree_leaves(results)]).sum().backward()
        return counter.get_total_flops() // 2

    def of_one_roi(name: str) -> int:
        layers = torch.nn.Sequential(getattr(heads, f"{name}_head"), getattr(heads, f"{name}_predictor"))
        return count(layers, channels, *getattr(heads, f"{name}_roi_pool").output_size)

    side = 1024  # The work of convolutions is proportional to the pixels.
    shape = config.model.inputs.channels, side, side
    backbone = count(model.backbone, *shape, is_input=True)
    rpn = count(lambda pixels: model.rpn.head(list(model.backbone(pixels).values())), *shape, is_input=True) - backbone
    box, extra = of_one_roi("box"), 0 if task == "box" else of_one_roi(task)
    sampler, groups, rng = heads.fg_bg_sampler, defaultdict(list), random.Random(0)
    for each in images:
        groups[bisect_right(STOCK_RATIO_GROUPS, each.size[1] / each.size[0])].append(each)
    for group in groups.values():
        for each in group:
            if predict:
                batch, rois, kept = [each], model.rpn.post_nms_top_n(), min(each.objects, heads.detections_per_img)
            else:
                batch, rois = [each, *rng.choices(group, k=BATCH - 1)], sampler.batch_size_per_image
                kept = min(STOCK_POSITIVES_PER_OBJECT * each.objects, int(rois * sampler.positive_fraction))
            pixels = math.prod(round_up(max(other.size[axis] for other in batch), 32) for axis in (0, 1))
            yield Counter(
                backbone=backbone * pixels // side**2, rpn=rpn * pixels // side**2, heads=box * rois + extra * kept
            )


def new_model(config: Config) -> Any:
    return BlankStep(config, DEVICE, BATCH).model()


def describe(works: Sequence[Work]) -> str:
    total = sum(works, Counter())
    parts = ", ".join(f"{stage} {count / len(works) / 1e9:.1f}" for stage, count in total.most_common())
    return f"{total.total() / len(works) / 1e9:.1f} GMAC an image ({parts})"


def main(config: str, annotations: Path, *, predict: bool = False) -> None:
    """`annotations` is a file in COCO's format. Its images are not read."""
    settings = tpu_detection.load_config(config)
    images = read_images(annotations, settings)
    print(f"{len(images)} images, with {statistics.mean(each.objects for each in images):.1f} objects on average.")
    print("stock:", describe(list(stock_work(settings, images, predict))), flush=True)
    print("ours:", describe(list((prediction_work if predict else training_work)(settings, images))))


if __name__ == "__main__":
    command_line(main)
