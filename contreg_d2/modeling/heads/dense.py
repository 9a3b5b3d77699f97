"""YOLOv8's head: at every cell, class logits and a distribution over the distance to each side."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

BINS = 16
# The distance that each bin stands for, in cells, where any cell that a box touches may predict it. A side
# can then lie behind the cell's centre, a thin box needs fine steps, and a long one needs a long reach.
_OVERLAP_BINS = (-0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 5, 6.5, 8.5, 11, 14, 18, 24, 32)
_LEAST_SIDE = 0.5  # pixels


class ConvBlock(nn.Sequential):
    """Convolution, batch norm and SiLU."""

    def __init__(self, in_channels: int, out_channels: int, kernel: int, stride: int = 1) -> None:
        super().__init__(
            nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False),
            nn.BatchNorm2d(out_channels, eps=1e-3, momentum=0.03),
            nn.SiLU(),
        )


class DenseOutput(NamedTuple):
    """What the head predicts. K counts the cells of all levels."""

    boxes: Tensor  # B×K×4 pixel corners
    logits: Tensor  # B×K×classes
    side_logits: Tensor  # B×K×4×BINS, for left, top, right and bottom
    anchors: Tensor  # K×2 cell centres (x, y) in pixels
    strides: Tensor  # K×1
    bins: Tensor | None = None  # the distances of the "overlap" assignment; None for 0, 1, 2 and so on


class DenseHead(nn.Module):
    """Takes one map for each of `channels` and `strides`, from fine to coarse.

    `assignment` is "centre", as in YOLOv8, or "overlap" for thin and tiny boxes; see assignment.py.
    """

    bins: Tensor | None

    def __init__(
        self, channels: Sequence[int], strides: Sequence[int], num_classes: int, assignment: str = "centre"
    ) -> None:
        super().__init__()
        self.strides = list(strides)
        box_width, class_width = max(64, channels[0] // 4), max(channels[0], min(num_classes, 100))
        self.box_branches = nn.ModuleList(_branch(width, box_width, 4 * BINS, bias=1.0) for width in channels)
        # The bias expects five objects in an image of 640 px.
        self.class_branches = nn.ModuleList(
            _branch(width, class_width, num_classes, bias=math.log(5 / num_classes / (640 / stride) ** 2))
            for width, stride in zip(channels, strides, strict=True)
        )

        self.register_buffer(
            "bins", None if assignment == "centre" else torch.tensor(_OVERLAP_BINS), persistent=False
        )
        if self.bins is not None:
            for name, bias in self.box_branches.named_parameters():
                if name.endswith(".2.bias"):  # boxes start about four cells wide
                    bias.data.copy_(-0.25 * self.bins.repeat(4))

    def forward(self, maps: Sequence[Tensor]) -> DenseOutput:
        side_logits = _run(self.box_branches, maps).unflatten(2, (4, BINS))
        grids = [_cell_centres(level) for level in maps]
        strides = torch.cat([torch.full_like(g[:, :1], s) for g, s in zip(grids, self.strides, strict=True)])
        anchors = torch.cat(grids) * strides
        bins = torch.arange(BINS, device=anchors.device) if self.bins is None else self.bins
        distances = (side_logits.softmax(3) * bins).sum(3) * strides
        starts, ends = anchors - distances[..., :2], anchors + distances[..., 2:]
        boxes = torch.cat([starts, ends if self.bins is None else ends.maximum(starts + _LEAST_SIDE)], 2)
        return DenseOutput(boxes, _run(self.class_branches, maps), side_logits, anchors, strides, self.bins)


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
