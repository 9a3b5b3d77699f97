"""Mamba YOLO's blocks, and the backbone and neck that are made of them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.convnext import LayerNorm2d

from contreg_d2.modeling.heads.dense import conv_block

from .ss2d import SS2D

STRIDES = (8, 16, 32)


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
        conv_block(half, channels, 3, stride=2),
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
        self.reduce = conv_block(channels, channels // 2, 1)
        self.fuse = conv_block(2 * channels, channels, 1)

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
        self.mix = nn.Sequential(LayerNorm2d(channels, eps=1e-6), *(SS2D(channels) for _ in range(scans)))
        self.gate = nn.Sequential(LayerNorm2d(channels, eps=1e-6), ResidualGate(channels))

    def forward(self, x: Tensor) -> Tensor:
        x = self.project(x)
        x = x + self.mix(x + self.local(x))  # the local block feeds the scan but not the skip
        return x + self.gate(x)


class Size(NamedTuple):
    """The widths and depths of one of the published models."""

    widths: Sequence[int]  # at strides 4, 8, 16 and 32
    depths: Sequence[int]
    neck_scans: int


SIZES = {
    "t": Size((32, 64, 128, 256), (1, 1, 3, 1), 1),
    "b": Size((64, 128, 256, 512), (1, 1, 3, 1), 1),
    "l": Size((96, 192, 384, 576), (2, 2, 6, 2), 2),
}


class MambaBackbone(nn.Module):
    """Images to maps at `STRIDES`."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.stages = nn.ModuleList()
        for index, (width, depth) in enumerate(zip(size.widths, size.depths, strict=True)):
            entry = VisionClueMerge(size.widths[index - 1], width) if index else stem(width)
            self.stages.append(nn.Sequential(entry, *(Block(width, width) for _ in range(depth))))
        self.pool = PoolingPyramid(size.widths[-1])

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fine = self.stages[1](self.stages[0](images))
        middle = self.stages[2](fine)
        return fine, middle, self.pool(self.stages[3](middle))


class MambaNeck(nn.Module):
    """From coarse to fine and back, giving P3, P4 and P5."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        _, fine, middle, coarse = size.widths

        def block(in_channels: int, channels: int) -> Block:
            return Block(in_channels, channels, scans=size.neck_scans, bias=False)

        self.top_down = block(coarse + middle, middle)
        self.p3 = block(middle + fine, fine)
        self.shrink_p3 = conv_block(fine, fine, 3, stride=2)
        self.p4 = block(fine + middle, middle)
        self.shrink_p4 = conv_block(middle, middle, 3, stride=2)
        self.p5 = block(middle + coarse, coarse)

    def forward(self, fine: Tensor, middle: Tensor, coarse: Tensor) -> list[Tensor]:
        middle = self.top_down(torch.cat([F.interpolate(coarse, scale_factor=2), middle], dim=1))
        p3 = self.p3(torch.cat([F.interpolate(middle, scale_factor=2), fine], dim=1))
        p4 = self.p4(torch.cat([self.shrink_p3(p3), middle], dim=1))
        return [p3, p4, self.p5(torch.cat([self.shrink_p4(p4), coarse], dim=1))]
