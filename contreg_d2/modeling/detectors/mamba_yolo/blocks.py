"""The parts of Mamba YOLO's backbone and neck. All maps are B×C×H×W."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from contreg_d2.modeling.heads.dense import ConvBlock

from .ss2d import SS2D, ChannelNorm


def _batch_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)


def _depthwise(channels: int) -> nn.Conv2d:
    return nn.Conv2d(channels, channels, 3, padding=1, groups=channels)


def _projection(in_channels: int, channels: int, bias: bool) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(in_channels, channels, 1, bias=bias), _batch_norm(channels), nn.SiLU())


def stem(channels: int) -> nn.Sequential:
    """Two strided convolutions, from the image to stride 4."""
    half = channels // 2
    return nn.Sequential(
        nn.Conv2d(3, half, 3, stride=2, padding=1, bias=False),
        _batch_norm(half),
        nn.GELU(),
        ConvBlock(half, channels, 3, stride=2),
    )


class VisionClueMerge(nn.Module):
    """Halves the height and width by stacking the four grids of every second pixel."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.project = _projection(4 * in_channels, channels, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        grids = [x[:, :, row::2, column::2] for column in (0, 1) for row in (0, 1)]
        return self.project(torch.cat(grids, dim=1))


class PoolingPyramid(nn.Module):
    """SPPF: a map beside one, two and three rounds of max-pooling."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduce = ConvBlock(channels, channels // 2, 1)
        self.fuse = ConvBlock(2 * channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        pooled = [self.reduce(x)]
        for _ in range(3):
            pooled.append(F.max_pool2d(pooled[-1], 5, stride=1, padding=2))
        return self.fuse(torch.cat(pooled, dim=1))


class ResidualGate(nn.Module):
    """The RG block."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = 8 * channels // 3
        self.expand = nn.Conv2d(channels, 2 * hidden, 1)
        self.local = _depthwise(hidden)
        self.reduce = nn.Conv2d(hidden, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        features, gate = self.expand(x).chunk(2, dim=1)
        return self.reduce(F.gelu(features + self.local(features)) * gate)


class Block(nn.Module):
    """The ODSSBlock. In the neck, its projection has no bias and it may chain several scans."""

    def __init__(self, in_channels: int, channels: int, *, scans: int = 1, bias: bool = True) -> None:
        super().__init__()
        self.project = _projection(in_channels, channels, bias)
        self.local = nn.Sequential(
            _depthwise(channels),
            _batch_norm(channels),
            nn.Conv2d(channels, channels, 1),
            nn.GELU(),
            nn.Conv2d(channels, channels, 1),
        )
        self.mix = nn.Sequential(ChannelNorm(channels, eps=1e-6), *(SS2D(channels) for _ in range(scans)))
        self.gate = nn.Sequential(ChannelNorm(channels, eps=1e-6), ResidualGate(channels))

    def forward(self, x: Tensor) -> Tensor:
        x = self.project(x)
        x = x + self.mix(x + self.local(x))  # the local block feeds the scan but not the skip
        return x + self.gate(x)
