"""Count the rounds that XLA's NMS loop takes on real images, which `tpu-detection compile` has to charge for.

    python benchmarks/nms_rounds.py --checkpoint RUN IMAGE...

The RPN of the checkpoint proposes at the standard size, 2,000 boxes a level, on batches of 8. A tile takes as many
rounds as its slowest level and image.
"""

import statistics
from unittest import mock

import torch
from harness import command_line
from torch import Tensor
from torchvision.transforms.functional import to_tensor

import tpu_detection
from tpu_detection.backend.kernels.nms import TILE
from tpu_detection.data.pixels.images import load_image
from tpu_detection.models.rcnn import rpn
from tpu_detection.ops.boxes import pairwise_iou
from tpu_detection.ops.pyramid import Pyramid


def rounds_of_tiles(boxes: Tensor, valid: Tensor, threshold: float) -> list[int]:
    keep, rounds = valid.clone(), []
    for start in range(0, boxes.shape[1], TILE):
        tile = slice(start, start + TILE)
        suppresses = (pairwise_iou(boxes[:, tile], boxes) > threshold).triu(start + 1)
        kept, before, count = keep[:, tile], None, 0
        while before is None or not torch.equal(kept, before):
            before, count = kept, count + 1
            kept = keep[:, tile] & ~(before[..., None] & suppresses[..., tile]).any(1)
        keep &= ~(kept[..., None] & suppresses).any(1)
        rounds.append(count)
    return rounds


@torch.no_grad()
def main(paths: tuple[str, ...], *, checkpoint: str) -> None:
    model = tpu_detection.load(checkpoint)
    model.transform.min_size, model.transform.max_size, model.canvases = (800,), 1333, None
    model.rpn._pre_nms_top_n["testing"] = 2000
    rounds = []
    for start in range(0, len(paths), 8):
        with mock.patch.object(rpn, "nms_keep", wraps=rpn.nms_keep) as nms:
            for path in paths[start : start + 8]:
                images, _ = model.pad([to_tensor(load_image(path))])
                model.rpn(images, Pyramid.of(model.backbone(model.normalize(images))))
        boxes, valid = (torch.cat([call.args[index] for call in nms.call_args_list]) for index in (0, 1))
        rounds += rounds_of_tiles(boxes, valid, model.rpn.nms_thresh)
    print(f"{len(rounds)} tiles: {statistics.mean(rounds):.1f} rounds on average, {max(rounds)} at most")


if __name__ == "__main__":
    command_line(main)
