"""Fine-tune Mask R-CNN on a Dataset of your own. Copy this file, and change the class to read your labels.

python scripts/finetune.py PennFudanPed runs/pedestrians
"""

import argparse
import logging
from pathlib import Path

import torch
from torchvision.io import ImageReadMode, decode_image
from torchvision.ops import masks_to_boxes

import tpu_detection


class Pedestrians(torch.utils.data.Dataset):
    """Reads PNGImages/NAME.png, and PedMasks/NAME_mask.png, in which each object has its own pixel value."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.images = sorted(root.glob("PNGImages/*.png"))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        path = self.images[index]
        ids = decode_image(str(self.root / "PedMasks" / f"{path.stem}_mask.png"))
        masks = ids == ids[ids > 0].unique()[:, None, None]
        target = {
            "boxes": masks_to_boxes(masks),
            "labels": torch.ones(len(masks), dtype=torch.int64),
            "masks": masks,
        }
        return decode_image(str(path), ImageReadMode.RGB), target


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("out", type=Path)
parser.add_argument("--config", help="default: settings chosen from the data")
parser.add_argument("--device", help="tpu, xla, cpu or cuda")
parser.add_argument("--max-steps", type=int)
arguments = parser.parse_args()
logging.basicConfig(format="%(message)s")
logging.getLogger("tpu_detection").setLevel(logging.INFO)

dataset = Pedestrians(arguments.data)
metrics = tpu_detection.train(
    dataset,
    arguments.out,
    classes=["pedestrian"],
    config=arguments.config,
    device=arguments.device,
    max_steps=arguments.max_steps,
)
print(f"box AP {metrics['box_ap']:.1f}, mask AP {metrics['mask_ap']:.1f}")

model = tpu_detection.load(arguments.out)
with torch.no_grad():
    (found,) = model([dataset[0][0] / 255])
for label, score, box in zip(found["labels"][:5], found["scores"], found["boxes"], strict=False):
    print(model.class_names[label], f"{score:.2f}", box.round().tolist())
