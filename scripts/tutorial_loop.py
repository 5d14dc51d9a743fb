"""Fine-tune Mask R-CNN on Penn-Fudan with a plain PyTorch loop, in the style of torchvision's tutorial.

    python scripts/tutorial_loop.py PennFudanPed

Only the marked lines differ from a torchvision script. The audit shows what the TPU does in each step.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torchvision import tv_tensors
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import box_iou, masks_to_boxes
from torchvision.transforms import v2

from tpu_detection import MaskRCNN, audit  # was: from torchvision.models.detection import MaskRCNN


class Pedestrians(torch.utils.data.Dataset):
    def __init__(self, files: list[Path], flip: float) -> None:
        self.files = files
        self.transform = v2.Compose([v2.RandomHorizontalFlip(flip), v2.ToDtype(torch.float32, scale=True)])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, dict[str, Any]]:
        file = self.files[index]
        # This makes the image contiguous. Otherwise TorchTPU compiles a small program to move each new image size.
        image = v2.functional.to_image(np.array(Image.open(file).convert("RGB")))
        ids = torch.from_numpy(np.array(Image.open(file.parents[1] / "PedMasks" / f"{file.stem}_mask.png")))
        masks = (ids == ids.unique()[1:, None, None]).to(torch.uint8)
        target = {
            "boxes": tv_tensors.BoundingBoxes(masks_to_boxes(masks), format="XYXY", canvas_size=ids.shape),
            "masks": tv_tensors.Mask(masks),
            "labels": torch.ones(len(masks), dtype=torch.int64),
        }
        return self.transform(image, target)


def tpu_device() -> torch.device:
    """Return TorchTPU's device if it has found a chip, and otherwise torch_xla's."""
    if hasattr(torch, "tpu"):
        torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE  # new: fuses the optimiser's ops into one program
        return torch.device("tpu")
    import torch_xla

    return torch_xla.device()


def small_model() -> MaskRCNN:
    """Build a model that two CPU cores can train. On a TPU, use maskrcnn_resnet50_fpn(weights="DEFAULT")."""
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=3)
    backbone.body.load_state_dict(
        load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")), strict=False
    )
    return MaskRCNN(
        backbone,
        num_classes=2,
        min_size=256,
        max_size=320,
        rpn_post_nms_top_n_train=300,
        rpn_post_nms_top_n_test=100,
        box_batch_size_per_image=64,
        box_detections_per_img=20,
    )


@torch.inference_mode()
def recall(model: MaskRCNN, dataset: Pedestrians, device: torch.device) -> float:
    """Return the share of people that a confident box overlaps with an IoU of at least 0.5."""
    model.eval()
    found = []
    for image, target in torch.utils.data.DataLoader(dataset, batch_size=None):
        (output,) = model([image.to(device)])
        boxes = output["boxes"].cpu()[output["scores"].cpu() > 0.5]
        found += (box_iou(target["boxes"], boxes) >= 0.5).any(1).tolist()
    return sum(found) / len(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds PNGImages and PedMasks")
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    files = sorted((arguments.data / "PNGImages").glob("*.png"))
    if not files:
        parser.error(f"{arguments.data} has no PNGImages/*.png")

    device = tpu_device()  # was: torch.device("cuda")
    torch.manual_seed(0)
    training = Pedestrians([file for index, file in enumerate(files) if index % 4], flip=0.5)
    loader = torch.utils.data.DataLoader(
        training,
        batch_size=2,
        shuffle=True,
        drop_last=True,
        collate_fn=lambda batch: tuple(zip(*batch, strict=True)),
    )
    model = small_model().to(device)
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.SGD(weights, lr=0.005, momentum=0.9, weight_decay=0.0005)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.001, total_iters=len(loader) - 1)

    with audit(lines=False) as report:
        for epoch in range(arguments.epochs):
            model.train()
            for images, targets in loader:
                images = [image.to(device) for image in images]
                targets = [{key: value.to(device) for key, value in target.items()} for target in targets]
                loss = sum(model(images, targets).values())
                value = loss.item()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                warm_up.step()
                print(f"loss {value:.3f}, {report.step()}", flush=True)
            share = recall(model, Pedestrians(files[::4], flip=0), device)
            print(f"epoch {epoch + 1}: found {share:.0%} of the held-out people, {report.step()}")


if __name__ == "__main__":
    main()
