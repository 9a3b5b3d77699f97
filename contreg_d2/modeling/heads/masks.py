"""A light semantic head, whose map each detection's box cuts to give its mask, and the head's loss."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone, build_backbone
from detectron2.structures import BitMasks, Instances, PolygonMasks
from torch import Tensor, nn

from contreg_d2.modeling.detector import mean_over_ranks
from contreg_d2.runtime.outlines import Mask
from contreg_d2.schema.values import with_values

from .dense import Pyramid, conv_block

_WIDTH = 32
_BACKBONE_KEYS = {"build_timm_backbone": "TIMM", "build_resnet_backbone": "RESNETS"}
_GAIN = 2.0
_MARGIN_SHARE, _MARGIN = 0.15, 4  # of a box's side, and pixels: a predicted box may reach so far past it


class MaskHead(nn.Module):
    """Logits for each class, twice as fine as the backbone's finest map, and at stride 4 at most.

    Args:
        maps: the backbone's. The finest shows where a defect ends.
        levels: the pyramid's, from fine to coarse. They show what is there, be it small or large.
    """

    def __init__(self, maps: Mapping[str, ShapeSpec], levels: Sequence[ShapeSpec], num_classes: int) -> None:
        super().__init__()
        self._name, finest = min(maps.items(), key=lambda item: item[1].stride)
        self._zoom, step = levels[0].stride / finest.stride, max(2, finest.stride // 4)
        self.detail = conv_block(finest.channels, _WIDTH, 1)
        self.laterals = nn.ModuleList(conv_block(level.channels, _WIDTH, 1) for level in levels)
        self.blend = nn.Sequential(conv_block(_WIDTH, _WIDTH, 3), conv_block(_WIDTH, _WIDTH, 3))
        self.output = nn.ConvTranspose2d(_WIDTH, num_classes, 2 * step, step, padding=step // 2)
        _start_with_whole_boxes(self.output)

    def forward(self, maps: Mapping[str, Tensor], levels: Sequence[Tensor]) -> Tensor:
        *finer, context = (lateral(level) for lateral, level in zip(self.laterals, levels, strict=True))
        for level in reversed(finer):
            context = level + F.interpolate(context, scale_factor=2.0, mode="bilinear")
        if self._zoom != 1:
            context = F.interpolate(context, scale_factor=self._zoom, mode="bilinear")
        return self.output(self.blend(self.detail(maps[self._name]) + context)).float()


def build_backbone_for_masks(cfg: CfgNode) -> tuple[Backbone, list[ShapeSpec]]:
    """The backbone, and the maps that its config names. With MODEL.MASK_ON it gives res2 before them."""
    group = _BACKBONE_KEYS.get(cfg.MODEL.BACKBONE.NAME)
    added = bool(cfg.MODEL.MASK_ON and group and "res2" not in cfg.MODEL[group].OUT_FEATURES)
    if added:
        cfg = with_values(cfg, {f"MODEL.{group}.OUT_FEATURES": ["res2", *cfg.MODEL[group].OUT_FEATURES]})
    backbone = build_backbone(cfg)
    return backbone, list(backbone.output_shape().values())[added:]


def build_mask_head(cfg: CfgNode, backbone: Backbone, pyramid: Pyramid) -> MaskHead | None:
    """The head on these two, if MODEL.MASK_ON asks for one."""
    levels = list(pyramid.output_shape().values())
    return MaskHead(backbone.output_shape(), levels, cfg.MODEL.NUM_CLASSES) if cfg.MODEL.MASK_ON else None


def mask_losses(logits: Tensor, size: Sequence[int], targets: list[Instances]) -> dict[str, Tensor]:
    """Cross-entropy and Dice, as means over the defects that have a shape.

    Each defect weighs the same, and only the pixels near its box count, since no others are ever used.

    Args:
        logits: of a `MaskHead`.
        size: the height and width of the padded input.
        targets: with `gt_masks`, as polygons or bitmaps. An empty one means that only the box is known.
    """
    height, width = size
    places, truths, weights, counts = [], [], [], []
    for image, target in enumerate(targets):
        if not target.has("gt_masks"):
            continue
        target = target.to("cpu")
        shaped = target.gt_masks.nonempty()
        for label in target.gt_classes[shaped].unique().tolist():
            own = target[shaped & (target.gt_classes == label)]
            weight = _weights(own.gt_boxes.tensor, target.gt_boxes.tensor[~shaped], own.image_size)
            padding = (0, width - weight.shape[1], 0, height - weight.shape[0])
            places.append(image * logits.shape[1] + label)
            truths.append(F.pad(_union(own.gt_masks, *own.image_size), padding))
            weights.append(F.pad(weight, padding))
            counts.append(len(own))
    total = mean_over_ranks(logits.new_tensor(sum(counts))).clamp(min=1e-6)
    if not places:  # every weight must get a gradient on every rank
        return dict.fromkeys(("loss_mask", "loss_dice"), 0 * logits.mean())
    truth, weight = (torch.stack(each).to(logits) for each in (truths, weights))
    chosen = F.interpolate(logits.flatten(0, 1)[places][:, None], (height, width), mode="bilinear")[:, 0]
    entropy = F.binary_cross_entropy_with_logits(chosen, truth, weight, reduction="sum")
    chances = chosen.sigmoid()
    shared, both = ((weight * each).sum((1, 2)) for each in (chances * truth, chances + truth))
    dice = (1 - 2 * shared / both.clamp(min=1e-6)) * logits.new_tensor(counts)
    return {"loss_mask": _GAIN * entropy / total, "loss_dice": _GAIN * dice.sum() / total}


def _weights(boxes: Tensor, unknown: Tensor, size: tuple[int, int]) -> Tensor:
    """H×W: a weight of 1 spread around each of `boxes`, and none inside the `unknown` ones."""
    weight = torch.zeros(size)
    for window in _windows(boxes, _MARGIN + _MARGIN_SHARE * (boxes[:, 2:] - boxes[:, :2])):
        weight[window] += 1 / max(1, weight[window].numel())
    for window in _windows(unknown, 0):
        weight[window] = 0
    return weight


def _windows(boxes: Tensor, margins: Tensor | float) -> list[tuple[slice, slice]]:
    corners = torch.cat([(boxes[:, :2] - margins).floor(), (boxes[:, 2:] + margins).ceil()], 1)
    return [np.s_[y0:y1, x0:x1] for x0, y0, x1, y1 in corners.clamp(min=0).int().tolist()]


def _union(masks: BitMasks | PolygonMasks, height: int, width: int) -> Tensor:
    if isinstance(masks, BitMasks):
        return masks.tensor.any(0)
    polygons = (points.reshape(-1, 2) for own in masks for points in own)
    return torch.from_numpy(Mask.of_outline(polygons, height, width).pixels(height, width))


def allow_bare_boxes(head: nn.Module) -> None:
    """Make one of Detectron2's mask heads pass over a box without a shape, which it would take for empty."""
    head.register_forward_pre_hook(_without_bare_boxes)
    if hasattr(head, "predictor"):
        _start_with_whole_boxes(head.predictor)


def _start_with_whole_boxes(output: Any) -> None:
    """A class that no shape teaches then keeps its box as its mask, and is never measured too small."""
    nn.init.zeros_(output.weight)
    nn.init.ones_(output.bias)


def _without_bare_boxes(
    head: nn.Module, inputs: tuple[Tensor, list[Instances]]
) -> tuple[Tensor, list[Instances]]:
    features, proposals = inputs
    if not head.training:
        return inputs
    # An image without targets has no proposals here, and no masks.
    kept = [
        (own.gt_masks.nonempty() if len(own) else torch.zeros(0, dtype=torch.bool)).to(features.device)
        for own in proposals
    ]
    return features[torch.cat(kept)], [own[shaped] for own, shaped in zip(proposals, kept, strict=True)]
