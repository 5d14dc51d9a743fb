"""Train torchvision's LR-ASPP on XLA to find squares in noise, with one XLA program per step.

    python scripts/segmentation.py

Replace `batch` with your own data, keeping all images the same size. FCN and DeepLabV3 work the same way.
"""

import torch
import torch_xla
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

import tpu_detection

SIDE, IGNORED = 64, 255


def batch(size: int = 8) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.zeros(size, SIDE, SIDE, dtype=torch.int64)
    for each, (y, x) in zip(labels, torch.randint(SIDE // 2, (size, 2)), strict=True):
        each[y : y + SIDE // 2, x : x + SIDE // 2] = 1
    images = torch.randn(size, 3, SIDE, SIDE) + 2 * labels[:, None]
    labels[:, :2] = IGNORED
    return images, labels


def main() -> None:
    device = torch_xla.device()
    torch.manual_seed(0)
    model = tpu_detection.from_torchvision(lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=2))
    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    torch_xla.sync()

    with tpu_detection.audit(lines=False) as report:
        for _ in range(40):
            images, labels = batch()
            # Labels stay on the host, where the model checks them before it sends them to the device.
            loss = sum(model(images.to(device), labels).values())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
            print(f"loss {loss.item():.3f}, {report.step()}")


if __name__ == "__main__":
    main()
