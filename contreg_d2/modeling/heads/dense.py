"""A light pyramid and YOLOv8's head, and how their keys under MODEL.DENSE_HEAD follow the data.

At every cell the head gives class logits, and a distribution over the distance to each side.
"""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation

from contreg_d2.data.dataset.advice import Advice
from contreg_d2.errors import UserError
from contreg_d2.schema.keys import CONFIG_VERSION

logger = logging.getLogger(__name__)

BINS = 16
# The distance that each bin stands for, in cells, where any cell that a box touches may predict it. A side
# can then lie behind the cell's centre, a thin box needs fine steps, and a long one needs a long reach.
_OVERLAP_BINS = (-0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 5, 6.5, 8.5, 11, 14, 18, 24, 32)
_LEAST_SIDE = 0.5  # pixels
_USUAL_LEVELS = ["res3", "res4", "res5"]


def conv_block(in_channels: int, out_channels: int, kernel: int, stride: int = 1) -> nn.Module:
    """Convolution, batch norm and SiLU."""
    norm = partial(nn.BatchNorm2d, eps=1e-3, momentum=0.03)
    return Conv2dNormActivation(
        in_channels, out_channels, kernel, stride, norm_layer=norm, activation_layer=nn.SiLU, inplace=False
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

    `assignment` is "centre", as in YOLOv8, or "overlap" for thin and tiny boxes; see dense_loss.py.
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
    return nn.Sequential(conv_block(in_channels, width, 3), conv_block(width, width, 3), last)


def _run(branches: nn.ModuleList, maps: Sequence[Tensor]) -> Tensor:
    return torch.cat(
        [branch(x).flatten(2).transpose(1, 2) for branch, x in zip(branches, maps, strict=True)], 1
    ).float()


def _cell_centres(level: Tensor) -> Tensor:
    rows, columns = (torch.arange(cells, device=level.device) + 0.5 for cells in level.shape[2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x.flatten(), y.flatten()], 1)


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
        self.laterals = nn.ModuleList(conv_block(shape.channels, width, 1) for shape in shapes)
        self.top_down = nn.ModuleList(conv_block(width, width, 3) for _ in shapes[1:])
        self.reductions = nn.ModuleList(conv_block(width, width, 3, stride=2) for _ in shapes[1:])
        self.bottom_up = nn.ModuleList(conv_block(width, width, 3) for _ in shapes[1:])

    def output_shape(self) -> Mapping[str, ShapeSpec]:
        return self._shapes

    def forward(self, maps: Sequence[Tensor]) -> dict[str, Tensor]:
        levels = [lateral(level) for lateral, level in zip(self.laterals, maps, strict=True)]
        for i in reversed(range(len(levels) - 1)):
            levels[i] = self.top_down[i](levels[i] + F.interpolate(levels[i + 1], scale_factor=2.0))
        for i in range(len(levels) - 1):
            levels[i + 1] = self.bottom_up[i](levels[i + 1] + self.reductions[i](levels[i]))
        return dict(zip(self._shapes, levels, strict=True))


def assignment_of(cfg: CfgNode) -> str:
    """MODEL.DENSE_HEAD.ASSIGNMENT. Weights that were trained under the other one give shifted boxes."""
    # Detectron2's merge_from_file upgrades nothing, so a key that the file lacks has today's default.
    if cfg.MODEL.DENSE_HEAD.ASSIGNMENT == "auto" and cfg.CONTREG_VERSION != CONFIG_VERSION:
        raise UserError("this config is of an earlier version: read it with contreg_d2.config.load_config")
    return cfg.MODEL.DENSE_HEAD.ASSIGNMENT


def inherit_head(cfg: CfgNode, earlier: CfgNode) -> None:
    """Take what was left open from the config of the weights to start from, which fit no other."""
    keys = cfg.MODEL.DENSE_HEAD
    if keys.ASSIGNMENT == "auto":
        keys.ASSIGNMENT = earlier.MODEL.DENSE_HEAD.ASSIGNMENT
    _set_levels(cfg, earlier.MODEL.TIMM.OUT_FEATURES)


def adapt_head(cfg: CfgNode, advice: Advice) -> None:
    """Fill in the assignment and the pyramid's levels, where they were left to the data."""
    keys = cfg.MODEL.DENSE_HEAD
    if keys.ASSIGNMENT == "auto":
        keys.ASSIGNMENT = "overlap"
    _set_levels(cfg, [f"res{stride.bit_length() - 1}" for stride in advice.strides])


def _set_levels(cfg: CfgNode, levels: list[str]) -> None:
    model = cfg.MODEL
    is_open = model.DENSE_HEAD.LEVELS == "auto" and model.BACKBONE.NAME == "build_timm_backbone"
    model.DENSE_HEAD.LEVELS = "given"
    if not is_open or list(model.TIMM.OUT_FEATURES) != _USUAL_LEVELS:
        return
    gone = {name[-1] for name in _USUAL_LEVELS if name not in levels}
    sources = [
        s for s in model.CONTINUITY.SOURCES if not (re.fullmatch(r"(res|p)\d", str(s)) and s[-1] in gone)
    ]
    if model.CONTINUITY.SOURCES and not sources:  # the regulariser needs the coarse level if no box does
        levels = sorted({*levels, *_USUAL_LEVELS})
    else:
        model.CONTINUITY.SOURCES = sources
    model.TIMM.OUT_FEATURES = list(levels)
    if levels != _USUAL_LEVELS:
        logger.info(f"The pyramid is built on {', '.join(levels)}.")
