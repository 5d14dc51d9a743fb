"""Time `tpu_detection.ops` beside torchvision's kernels at 1,000 and 30,000 boxes.

    python benchmarks/drop_in_ops.py

RoIAlign pools 7x7 from [2, 32, 50, 76] features, forward and backward. Each case has a process of its own, whose
peak memory includes the libraries and, on XLA, the compiler. Each time is the best of two runs after a warm-up.
"""

import multiprocessing
from typing import Any, Literal, get_args

from harness import command_line, in_own_process, peak_mib, timed

Op = Literal["roi_align 2 samples", "roi_align adaptive", "quantized_roi_align", "nms", "batched_nms"]


def measure(op: str, count: int, side: str) -> tuple[float, float]:
    import torch
    import torchvision

    from tpu_detection import ops as ours
    from tpu_detection.backend import fetch
    from tpu_detection.runtime.device import open_device

    device = open_device("xla" if side == "XLA" else "cpu").torch
    ops = torchvision.ops if side == "torchvision" else ours
    torch.manual_seed(0)
    corner = torch.rand(count, 2) * torch.tensor([900, 500])
    boxes = torch.cat([corner, corner + 16 + torch.rand(count, 2) * 284], 1)
    rois = torch.cat([torch.randint(2, (count, 1)), boxes], 1).to(device)
    boxes = boxes.to(device)
    scores, classes = torch.rand(count).to(device), torch.randint(80, (count,)).to(device)
    features = torch.randn(2, 32, 50, 76).to(device).requires_grad_()
    integers = torch.randint(256, features.shape, dtype=torch.uint8).to(device)

    def run() -> list[Any]:
        if op == "nms":
            return [ops.nms(boxes, scores, 0.5)]
        if op == "batched_nms":
            return [ops.batched_nms(boxes, scores, classes, 0.5)]
        if op == "quantized_roi_align" and side == "torchvision":
            # Its quantized kernel takes one image, and quantized boxes.
            image = torch._make_per_tensor_quantized_tensor(integers[:1], 0.1, 128)
            quantized = torch.quantize_per_tensor(torch.cat([0 * boxes[:, :1], boxes], 1), 5.0, 0, torch.quint8)
            return [ops.roi_align(image, quantized, 7, 1 / 16, 2)]
        if op == "quantized_roi_align":
            return [ours.quantized_roi_align(integers, rois, 7, 1 / 16, 2, scale=0.1, zero_point=128)]
        pooled = ops.roi_align(features, rois, 7, 1 / 16, -1 if "adaptive" in op else 2)
        return list(torch.autograd.grad(pooled, features, pooled.detach()))

    seconds = [timed(lambda: fetch(run())) for _ in range(3)]
    return min(seconds[1:]), peak_mib() / 1024


def main(*, ops: tuple[Op, ...] = get_args(Op), boxes: tuple[int, ...] = (1000, 30_000)) -> None:
    sides = ("torchvision", "CPU", "XLA")
    # Each process is forked from a server that has imported torch and run nothing.
    multiprocessing.set_forkserver_preload(["torch", "torchvision"])
    print(f"| Op | Boxes | {' | '.join(sides)} |")
    for op in ops:
        for count in boxes:
            cells = []
            for side in sides:
                seconds, gib = in_own_process(measure, op, count, side, method="forkserver")
                cells.append(f"{seconds * 1000:.0f} ms, {gib:.1f} GiB")
            print(f"| {op} | {count:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    command_line(main)
