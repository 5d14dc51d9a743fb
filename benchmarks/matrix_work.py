"""Count the matmul work of an R-CNN's traced step on a data set, beside what stock torchvision needs.

    python benchmarks/matrix_work.py maskrcnn_resnet50_fpn instances_train2017.json [--predict]

The figures are billions of multiply-adds (GMAC) for the average image, in matmuls and convolutions. They are counts,
not timings, and leave out work on vectors, such as matching and softmax. Nothing is compiled.
"""

import gc
import json
import math
import random
import statistics
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from harness import command_line
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

import tpu_detection
from tpu_detection.commands.compile import ASSUMED_CLASSES, blank_batch, trace_here
from tpu_detection.config import Config
from tpu_detection.core.canvas import Size, round_up
from tpu_detection.core.canvas_search import best_canvases
from tpu_detection.inference.batching import photo_canvases
from tpu_detection.inference.chunked_heads import CHUNK_SLOTS, ChunkedHeads, can_chunk
from tpu_detection.models.build import build_model
from tpu_detection.models.rcnn.scene import first_slots
from tpu_detection.runtime.device import Device, open_device
from tpu_detection.runtime.offline.tracing import placeholder, stage_in, trace
from tpu_detection.runtime.program import move_model
from tpu_detection.testing.programs import kind, opened

BATCH = 8
PLANNED_CANVASES, PLANNED_ROIS_PER_OBJECT = 6, 3
STOCK_POSITIVES_PER_OBJECT = 11
"""A trained model has about that many on Penn-Fudan."""
STOCK_RATIO_GROUPS = [2 ** (third / 3) for third in range(-3, 4)]
"""torchvision's recipes make each batch of images whose aspect ratios lie between the same two of these."""

Work = Counter[str]
"""The multiply-adds of each stage."""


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


def multiplications(operation: Any) -> int:
    outputs, weights = math.prod(operation.results[0].type.shape), operation.operands[1].type.shape
    if kind(operation) == "dot":
        return outputs * weights[0]
    if kind(operation) == "dot_general":
        axes = stablehlo.DotDimensionNumbers(operation.attributes["dot_dimension_numbers"]).rhs_contracting_dimensions
        return outputs * math.prod(weights[axis] for axis in axes)
    layout = stablehlo.ConvDimensionNumbers(operation.attributes["dimension_numbers"])
    channels = weights[layout.kernel_output_feature_dimension]
    # The gradient of a strided convolution spreads its input out with zeros, which need no work.
    spread = math.prod(operation.attributes["lhs_dilation"]) if "lhs_dilation" in operation.attributes else 1
    return outputs * math.prod(weights) // channels // spread


def trips(loop: Any) -> int:
    """Return the limit of a loop that counts up from 0, which is what `Graph.repeat` builds."""
    *_, test, _ = loop.regions[0].blocks[0].operations
    if kind(test.operation) != "compare" or kind(limit := test.operands[1].owner) != "constant":
        raise ValueError(f"The trips of a loop with matmuls depend on the data: {loop.location}")
    return ir.DenseIntElementsAttr(limit.attributes["value"])[0]


def matmuls(parent: Any, functions: Mapping[str, Any], outer_stage: str) -> Iterator[tuple[str, int]]:
    """Yield the stage and the multiply-adds of each matmul that `parent` runs, through calls and loops."""
    for each in (op.operation for region in parent.regions for block in region.blocks for op in block.operations):
        if kind(each) in ("dot", "dot_general", "convolution"):
            yield stage_in(str(each.location)) or outer_stage, multiplications(each)
        elif each.name == "func.call" or each.regions:
            inner = functions[each.attributes["callee"].value] if each.name == "func.call" else each
            for stage, count in matmuls(inner, functions, stage_in(str(each.location)) or outer_stage):
                yield stage, count * (trips(each) if kind(each) == "while" else 1)


def work_of(bytecode: bytes) -> Work:
    work: Work = Counter()
    with opened(bytecode) as module:
        functions = {each.name.value: each.operation for each in module.body.operations}
        for stage, count in matmuls(functions["main"], functions, "other"):
            work[stage.replace("fpn", "backbone")] += count
    gc.collect()  # Otherwise XLA would later try to run what was traced.
    return work


def training_work(config: Config, images: Sequence[Image], device: Device) -> Iterator[Work]:
    """Yield each image's share of a step, on the canvases and head slots that a long run would get."""
    inputs = config.model.inputs
    sizes = [each.size for each in images]
    canvases = config.data.canvases or best_canvases(sizes, PLANNED_CANVASES, inputs.multiple)
    if (slots := config.train.head_slots) is None:
        slots = round_up(math.ceil(PLANNED_ROIS_PER_OBJECT * statistics.mean(each.objects for each in images)), 8)
    print(f"Canvases: {canvases}. Head slots: {slots}.")
    train = config.train.model_copy(update={"head_slots": slots})
    for canvas, count in Counter(inputs.canvas(each.size, canvases) for each in images).items():
        own = config.model_copy(update={"train": train, "data": config.data.model_copy(update={"canvases": [canvas]})})
        work = work_of(trace_here(own, device, "train", BATCH)[0].bytecode)
        yield from [Counter({stage: total // BATCH for stage, total in work.items()})] * count


def prediction_work(config: Config, images: Sequence[Image], device: Device) -> Iterator[Work]:
    """Yield the work of `predict` for each image, if it detects the labelled objects."""
    inputs, model = config.model.inputs, move_model(new_model(config), device.torch)
    if not can_chunk(model):
        raise SystemExit("--predict needs a Mask R-CNN or Keypoint R-CNN that keeps many detections.")
    step, chunks = ChunkedHeads(model, device), defaultdict(list)
    for each in images:
        canvas = inputs.canvas(each.size, config.data.canvases or photo_canvases(inputs))
        chunks[canvas].append(math.ceil(min(each.objects, model.outputs.max_detections) / CHUNK_SLOTS))
    print(f"Canvases: {sorted(chunks)}.")

    def traced(function: Any, *arguments: Any) -> tuple[Work, Any]:
        given = pytree.tree_map_only(torch.Tensor, lambda each: placeholder(each.shape, each.dtype), arguments)
        results: list[Any] = []

        def run() -> list[Any]:
            results.append(function(*given))
            return results

        return work_of(trace(run, [], {}).bytecode), results[0]

    for canvas, counts in chunks.items():
        batch = blank_batch(config, "infer", 1, canvas)[0]
        boxes, (found, maps) = traced(step.compute_boxes, batch)
        heads, _ = traced(step.compute_heads, batch, maps, first_slots(found, CHUNK_SLOTS))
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
    return build_model(config, config.model.num_classes or ASSUMED_CLASSES, load_weights=False)


def describe(works: Sequence[Work]) -> str:
    total = sum(works, Counter())
    parts = ", ".join(f"{stage} {count / len(works) / 1e9:.1f}" for stage, count in total.most_common())
    return f"{total.total() / len(works) / 1e9:.1f} GMAC an image ({parts})"


def main(config: str, annotations: Path, *, predict: bool = False) -> None:
    """`annotations` is a file in COCO's format. Its images are not read."""
    settings = tpu_detection.load_config(config)
    images, device = read_images(annotations, settings), Device("tpu", "bf16", open_device("xla").torch, 1)
    print(f"{len(images)} images, with {statistics.mean(each.objects for each in images):.1f} objects on average.")
    print("stock:", describe(list(stock_work(settings, images, predict))), flush=True)
    print("ours:", describe(list((prediction_work if predict else training_work)(settings, images, device))))


if __name__ == "__main__":
    command_line(main)
