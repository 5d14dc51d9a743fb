"""Feature pyramids over a body that is not torchvision's."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork

PLAIN_STRIDE = 16


class WithFpn(nn.Module):
    """An FPN over a body that returns a list of maps, finest first."""

    def __init__(
        self, body: nn.Module, channels: Sequence[int], width: int, top: nn.Module, channels_last: bool
    ) -> None:
        super().__init__()
        self.body, self.fpn = body, FeaturePyramidNetwork(list(channels), width, top)
        self.out_channels, self.channels_last = width, channels_last

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        maps = self.body(pixels)[-len(self.fpn.inner_blocks) :]
        maps = [each.permute(0, 3, 1, 2) if self.channels_last else each for each in maps]
        return self.fpn(OrderedDict((str(level), each) for level, each in enumerate(maps)))


class SimplePyramid(nn.Module):
    """ViTDet's pyramid (Li et al., 2022): every level is made from a plain ViT's last map.

    body: returns a list whose last entry is that map. The image is rescaled so that a patch covers 16 canvas pixels.
    """

    def __init__(
        self, body: nn.Module, channels: int, patch: int, width: int, strides: Sequence[int], top: nn.Module
    ) -> None:
        super().__init__()
        self.body, self.patch, self.out_channels = body, patch, width
        self.levels = nn.ModuleList(_level(channels, width, stride) for stride in strides)
        self.top = top

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        if self.patch != PLAIN_STRIDE:
            size = [side // PLAIN_STRIDE * self.patch for side in pixels.shape[2:]]
            pixels = F.interpolate(pixels, size, mode="bilinear")
        last = self.body(pixels)[-1]
        maps = [level(last) for level in self.levels]
        maps, names = self.top(maps, maps[:], [str(level) for level in range(len(maps))])
        return OrderedDict(zip(names, maps, strict=True))


class _ChannelNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _level(channels: int, width: int, stride: int) -> nn.Sequential:
    layers: list[nn.Module] = [nn.MaxPool2d(stride // PLAIN_STRIDE)] if stride > PLAIN_STRIDE else []
    for doubling in range(round(math.log2(PLAIN_STRIDE / stride))):
        layers += [_ChannelNorm(channels), nn.GELU()] if doubling else []
        layers.append(nn.ConvTranspose2d(channels, channels // 2, 2, stride=2))
        channels //= 2
    layers += [nn.Conv2d(channels, width, 1, bias=False), _ChannelNorm(width)]
    return nn.Sequential(*layers, nn.Conv2d(width, width, 3, padding=1, bias=False), _ChannelNorm(width))
