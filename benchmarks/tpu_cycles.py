"""Compile the standard model for one v5e chip, beside its dense layers alone and the two known RoIAligns.

    python benchmarks/tpu_cycles.py [CASE ...]

Every figure is the compiler's estimate plus the charges of docs/performance.md. None is a timing.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from harness import command_line
from torch import Tensor

import tpu_detection
from tpu_detection.commands.benchmark import ESTIMATES
from tpu_detection.commands.compile import describe, estimate, summarize
from tpu_detection.models.build import build_model
from tpu_detection.ops.interpolation import box_bins
from tpu_detection.ops.plane import pack
from tpu_detection.ops.pooling import pool
from tpu_detection.ops.rewrites import tpu_rewrites
from tpu_detection.ops.select import pick, positions, take
from tpu_detection.runtime.device import open_device
from tpu_detection.runtime.offline.chips import CHIPS
from tpu_detection.runtime.offline.compiler import compile_for
from tpu_detection.runtime.offline.tracing import trace

CONFIG = tpu_detection.load_config("maskrcnn_r50_fpn_v5e")
CHIP, BATCH, CANVAS, STRIDES = CHIPS["v5e"], 8, (800, 1344), (4, 8, 16, 32)
ROIS = {7: 512, 14: 128}
"""The RoIs per image for each output size."""
DEVICE = open_device("xla", "bf16")


def blank(*shape: int, dtype: torch.dtype = torch.bfloat16, grad: bool = False) -> Tensor:
    return torch.empty(shape, dtype=dtype).to(DEVICE.torch).requires_grad_(grad)


def measure(function: Callable[[], Any], batch: int) -> dict[str, Any]:
    return summarize(compile_for(CHIP, trace(function, [], {})), CHIP, 1, batch)


def whole_step(mode: str) -> dict[str, Any]:
    summary = estimate(CONFIG, None, mode)
    print(describe(summary), end="\n\n", flush=True)
    if mode == "train":  # `doctor --benchmark` compares a chip's timing with it.
        estimates = json.loads(ESTIMATES.read_bytes()) | {"v5e": round(summary["mcycles_per_image"], 1)}
        ESTIMATES.write_text(json.dumps(estimates) + "\n")
    return summary


def dense_layers() -> dict[str, Any]:
    """Compile torchvision's own backbone, FPN and heads, forward and backward, on given RoI features."""
    model = tpu_detection.to_torchvision(build_model(CONFIG, 91, load_weights=False)).to(DEVICE.torch)
    heads, images = model.roi_heads, blank(BATCH, 3, *CANVAS, dtype=torch.float32)
    box_rois, mask_rois = (blank(BATCH * count, 256, size, size, grad=True) for size, count in ROIS.items())
    inputs = [box_rois, mask_rois, *(each for each in model.parameters() if each.requires_grad)]

    def step() -> tuple[Tensor, ...]:
        # Only the FPN's resizing is rewritten, since the CPU backend cannot trace its gradient.
        with DEVICE.computing(), tpu_rewrites(DEVICE.torch):
            logits, deltas = model.rpn.head(list(model.backbone(images).values()))
            outputs = [*logits, *deltas, *heads.box_predictor(heads.box_head(box_rois))]
            outputs.append(heads.mask_predictor(heads.mask_head(mask_rois)))
        return torch.autograd.grad(torch.stack([each.float().square().sum() for each in outputs]).sum(), inputs)

    return measure(step, BATCH)


def our_roi_align(maps: list[Tensor], boxes: Tensor, level: Tensor, size: int) -> Tensor:
    # Packing twice traces the same ops twice, which XLA computes once.
    pooled = pool(pack(maps), [1 / stride for stride in STRIDES], boxes, level, (size, size), 2)
    return pooled.permute(0, 1, 3, 4, 2)


def einsums_on_every_level(maps: list[Tensor], boxes: Tensor, level: Tensor, size: int) -> Tensor:
    pooled = []
    for index, (stride, feature) in enumerate(zip(STRIDES, maps, strict=True)):
        height, width = feature.shape[2:]
        heights, widths = (boxes.new_full(level.shape, each) for each in (height, width))
        rows, columns = box_bins(boxes / stride, heights, widths, (size, size), 2, False)
        across = columns.weights(positions(width, boxes)) * (level == index)[..., None, None]
        lines = torch.einsum("brqw,bchw->brqhc", across.bfloat16(), feature)
        pooled.append(torch.einsum("brph,brqhc->brpqc", rows.weights(positions(height, boxes)).bfloat16(), lines))
    return sum(pooled[1:], pooled[0])


def gathers_from_one_table(maps: list[Tensor], boxes: Tensor, level: Tensor, size: int) -> Tensor:
    cells = [each.shape[2] * each.shape[3] for each in maps]
    facts = [[STRIDES[index], *each.shape[2:], sum(cells[:index])] for index, each in enumerate(maps)]
    stride, height, width, start = (pick(each, level) for each in boxes.new_tensor(facts).unbind(1))
    rows, columns = box_bins(boxes / stride[..., None], height, width, (size, size), 2, False)
    (y, y_weight), (x, x_weight) = rows.taps(), columns.taps()
    row_start = start.int()[..., None, None] + y * width.int()[..., None, None]
    index = row_start[:, :, :, None, :, None] + x[:, :, None, :, None, :]
    weight = y_weight[:, :, :, None, :, None] * x_weight[:, :, None, :, None, :]
    taps = take(torch.cat([each.flatten(2).transpose(1, 2) for each in maps], 1), index.flatten(1))
    return (taps.view(*index.shape, -1) * weight[..., None].bfloat16()).sum((4, 5))


def both_roi_aligns(kernel: Callable[..., Tensor], batch: int) -> dict[str, Any]:
    maps = [blank(batch, CANVAS[0] // stride, CANVAS[1] // stride, 256, grad=True) for stride in STRIDES]

    def step() -> tuple[Any, ...]:
        pooled = [
            kernel(
                [each.permute(0, 3, 1, 2) for each in maps],
                blank(batch, count, 4, dtype=torch.float32),
                blank(batch, count, dtype=torch.int32),
                size,
            )
            for size, count in ROIS.items()
        ]
        return pooled, torch.autograd.grad(pooled, maps, [blank(*each.shape) for each in pooled])

    return measure(step, batch)


def matmul() -> dict[str, Any]:
    """Check the estimates on a known cost: this needs 2 x 4096**3 / 131,072 = 1.049 million cycles."""
    left, right = blank(4096, 4096), blank(4096, 4096)
    return measure(lambda: left @ right, 1)


# The known RoIAligns are compiled at batch 2, as they need several times the memory.
CASES: dict[str, Callable[[], dict[str, Any]]] = {
    "matmul": matmul,
    "roi-ours": partial(both_roi_aligns, our_roi_align, BATCH),
    "roi-einsums": partial(both_roi_aligns, einsums_on_every_level, 2),
    "roi-gathers": partial(both_roi_aligns, gathers_from_one_table, 2),
    "dense": dense_layers,
    "train": partial(whole_step, "train"),
    "infer": partial(whole_step, "infer"),
}


def main(names: tuple[str, ...] = tuple(CASES)) -> None:
    if unknown := set(names) - set(CASES):
        raise SystemExit(f"There is no case {', '.join(unknown)}. Choose from {', '.join(CASES)}.")
    for name in names:
        result = CASES[name]()
        print(
            f"{name}: batch {result['batch_per_chip']}, {result['estimated_mcycles_per_image']:.2f} estimated + "
            f"{result['charged_mcycles_per_image']:.2f} charged = {result['mcycles_per_image']:.2f} Mcycles an "
            f"image, {result['hbm_gib']:.1f} GiB, compiled in {result['compile_seconds']:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    command_line(main)
