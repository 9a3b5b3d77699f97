"""A light feature pyramid: one pass from coarse to fine, and one back."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch.nn.functional as F
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from contreg_d2.errors import UserError

from .dense import ConvBlock


class Pyramid(nn.Module):
    """Takes maps from fine to coarse. Returns p3 for stride 8, p4 for 16 and so on, all `width` wide."""

    def __init__(self, shapes: Sequence[ShapeSpec], width: int) -> None:
        super().__init__()
        strides = [shape.stride for shape in shapes]
        if any(coarse != 2 * fine for fine, coarse in pairwise(strides)):
            raise UserError(
                f"a pyramid needs consecutive maps from fine to coarse, not those of strides {strides}; "
                "see the backbone's OUT_FEATURES"
            )
        self._shapes = {
            f"p{shape.stride.bit_length() - 1}": ShapeSpec(channels=width, stride=shape.stride)
            for shape in shapes
        }
        self.laterals = nn.ModuleList(ConvBlock(shape.channels, width, 1) for shape in shapes)
        self.top_down = nn.ModuleList(ConvBlock(width, width, 3) for _ in shapes[1:])
        self.reductions = nn.ModuleList(ConvBlock(width, width, 3, stride=2) for _ in shapes[1:])
        self.bottom_up = nn.ModuleList(ConvBlock(width, width, 3) for _ in shapes[1:])

    def output_shape(self) -> Mapping[str, ShapeSpec]:
        return self._shapes

    def forward(self, maps: Sequence[Tensor]) -> dict[str, Tensor]:
        levels = [lateral(level) for lateral, level in zip(self.laterals, maps, strict=True)]
        for i in reversed(range(len(levels) - 1)):
            levels[i] = self.top_down[i](levels[i] + F.interpolate(levels[i + 1], scale_factor=2.0))
        for i in range(len(levels) - 1):
            levels[i + 1] = self.bottom_up[i](levels[i + 1] + self.reductions[i](levels[i]))
        return dict(zip(self._shapes, levels, strict=True))
