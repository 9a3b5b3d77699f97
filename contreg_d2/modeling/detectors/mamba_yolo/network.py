"""Mamba YOLO's backbone and neck."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from contreg_d2.modeling.heads.dense import ConvBlock

from .blocks import Block, PoolingPyramid, VisionClueMerge, stem

STRIDES = (8, 16, 32)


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
        self.shrink_p3 = ConvBlock(fine, fine, 3, stride=2)
        self.p4 = block(fine + middle, middle)
        self.shrink_p4 = ConvBlock(middle, middle, 3, stride=2)
        self.p5 = block(middle + coarse, coarse)

    def forward(self, fine: Tensor, middle: Tensor, coarse: Tensor) -> list[Tensor]:
        middle = self.top_down(torch.cat([F.interpolate(coarse, scale_factor=2), middle], dim=1))
        p3 = self.p3(torch.cat([F.interpolate(middle, scale_factor=2), fine], dim=1))
        p4 = self.p4(torch.cat([self.shrink_p3(p3), middle], dim=1))
        return [p3, p4, self.p5(torch.cat([self.shrink_p4(p4), coarse], dim=1))]
