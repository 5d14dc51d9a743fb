"""Train a detector of your own: a head that finds objects by their centres, with its own loss.

    python scripts/own_model.py path/to/labels runs/centres NUM_CLASSES

NUM_CLASSES counts the background.
"""

import sys

import torch
import torchvision
from torch import Tensor, nn
from torchvision.ops import sigmoid_focal_loss

import tpu_detection
from tpu_detection import Detector, ImageBatch, InputSpec, Instances, OutputSpec
from tpu_detection.ops import batch_count, constant, padded_nms, take

STRIDE = 8


class CentreDetector(Detector):
    def __init__(self, num_classes: int, size: int = 128) -> None:
        super().__init__()
        self.inputs = InputSpec(min_size=size, max_size=size * 3 // 2)
        self.outputs = OutputSpec(num_classes, max_detections=20)
        self.backbone = nn.Sequential(*list(torchvision.models.resnet18().children())[:6])
        self.head = nn.Conv2d(128, num_classes - 1 + 4, 3, padding=1)
        nn.init.constant_(self.head.bias[:-4], -4)

    def cells(self, images: ImageBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Return each cell's class logits [B, N, classes] and box [B, N, 4], and the cells' centres [N, 2]."""
        maps = self.head(self.backbone(self.normalize(images))).float()
        rows, columns = (torch.arange(side, device=maps.device) for side in maps.shape[2:])
        centres = (torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).flatten(0, 1) + 0.5) * STRIDE
        values = maps.flatten(2).transpose(1, 2)
        reach = nn.functional.softplus(values[..., -4:]) * 2 * STRIDE
        return values[..., :-4], torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], -1), centres

    def losses(self, images: ImageBatch, targets: Instances) -> dict[str, Tensor]:
        logits, boxes, centres = self.cells(images)
        offsets = (targets.boxes[..., :2] + targets.boxes[..., 2:])[:, :, None] / 2 - centres
        owns = targets.valid[..., None] & (offsets.abs().amax(3) < constant(STRIDE, offsets))  # [B, objects, N]
        is_class = targets.labels[..., None] == torch.arange(1, logits.shape[2] + 1, device=logits.device)
        wanted = (owns[..., None] & is_class[:, :, None]).any(1)
        errors = (boxes[:, None] - targets.boxes[:, :, None]).abs().mean(3) / STRIDE
        count = batch_count(owns)
        return {
            "centres": sigmoid_focal_loss(logits, wanted.float(), reduction="sum") / count,
            "edges": torch.where(owns, errors, 0).sum() / count,
        }

    def detect(self, images: ImageBatch) -> Instances:
        logits, boxes, _ = self.cells(images)
        scores, classes = logits.sigmoid().max(2)
        likely = scores > constant(self.score_threshold, scores)
        best, valid = padded_nms(boxes, scores, 0.4, self.outputs.max_detections, valid=likely)
        return Instances(take(boxes, best), valid, take(classes.int(), best) + 1, take(scores, best))


if __name__ == "__main__":
    data, run, num_classes = sys.argv[1], sys.argv[2], int(sys.argv[3])
    tpu_detection.train(data, run, model=CentreDetector(num_classes))
    model = tpu_detection.load(run, model=CentreDetector(num_classes))
    print(tpu_detection.evaluate(model, data))
