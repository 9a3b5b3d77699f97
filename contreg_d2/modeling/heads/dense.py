"""YOLOv8's head: at every cell, class logits and a distribution over the distance to each side."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

BINS = 16


class ConvBlock(nn.Sequential):
    def __init__(self, in_channels: int, out_channels: int, kernel: int, stride: int = 1) -> None:
        super().__init__(
            nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False),
            nn.BatchNorm2d(out_channels, eps=1e-3, momentum=0.03),
            nn.SiLU(),
        )


class DenseOutput(NamedTuple):
    """K counts the cells of all levels."""

    boxes: Tensor  # B×K×4 pixel corners
    logits: Tensor  # B×K×classes
    side_logits: Tensor  # B×K×4×BINS, for left, top, right and bottom
    anchors: Tensor  # K×2 cell centres (x, y) in pixels
    strides: Tensor  # K×1


class DenseHead(nn.Module):
    def __init__(self, channels: Sequence[int], strides: Sequence[int], num_classes: int) -> None:
        super().__init__()
        self.strides = list(strides)
        box_width, class_width = max(64, channels[0] // 4), max(channels[0], min(num_classes, 100))
        self.box_branches = nn.ModuleList(_branch(width, box_width, 4 * BINS, bias=1.0) for width in channels)
        # The bias expects five objects in an image of 640 px.
        self.class_branches = nn.ModuleList(
            _branch(width, class_width, num_classes, bias=math.log(5 / num_classes / (640 / stride) ** 2))
            for width, stride in zip(channels, strides, strict=True)
        )

    def forward(self, maps: Sequence[Tensor]) -> DenseOutput:
        side_logits = _run(self.box_branches, maps).unflatten(2, (4, BINS))
        grids = [_cell_centres(level) for level in maps]
        strides = torch.cat([torch.full_like(g[:, :1], s) for g, s in zip(grids, self.strides, strict=True)])
        anchors = torch.cat(grids) * strides
        distances = (side_logits.softmax(3) * torch.arange(BINS, device=anchors.device)).sum(3) * strides
        boxes = torch.cat([anchors - distances[..., :2], anchors + distances[..., 2:]], 2)
        return DenseOutput(boxes, _run(self.class_branches, maps), side_logits, anchors, strides)


def _branch(in_channels: int, width: int, outputs: int, bias: float) -> nn.Sequential:
    last = nn.Conv2d(width, outputs, 1)
    assert last.bias is not None
    nn.init.constant_(last.bias, bias)
    return nn.Sequential(ConvBlock(in_channels, width, 3), ConvBlock(width, width, 3), last)


def _run(branches: nn.ModuleList, maps: Sequence[Tensor]) -> Tensor:
    return torch.cat(
        [branch(x).flatten(2).transpose(1, 2) for branch, x in zip(branches, maps, strict=True)], 1
    ).float()


def _cell_centres(level: Tensor) -> Tensor:
    rows, columns = (torch.arange(cells, device=level.device) + 0.5 for cells in level.shape[2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x.flatten(), y.flatten()], 1)
