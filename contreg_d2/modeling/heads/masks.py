"""A light semantic head, whose map each detection's box cuts to give its mask, and the head's loss."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.structures import BitMasks, Instances, PolygonMasks
from torch import Tensor, nn

from contreg_d2.modeling.detector import mean_over_ranks
from contreg_d2.runtime.outlines import Mask

from .dense import conv_block

_WIDTH, _STRIDE = 32, 2
_GAIN = 2.0
_MARGIN_SHARE, _MARGIN = 0.15, 4  # of a box's side, and pixels: a predicted box may reach so far past it


class MaskHead(nn.Module):
    """Logits for each class at stride 2. A pyramid's level says what is there, the image where it ends."""

    def __init__(self, channels: int, stride: int, num_classes: int) -> None:
        super().__init__()
        self._zoom = stride / 4
        self.detail = nn.Sequential(conv_block(3, _WIDTH // 2, 3, 2), conv_block(_WIDTH // 2, _WIDTH, 3, 2))
        self.context = conv_block(channels, _WIDTH, 1)
        self.blend = conv_block(_WIDTH, _WIDTH, 3)
        self.output = nn.ConvTranspose2d(_WIDTH, num_classes, 4, stride=2, padding=1)
        _start_with_whole_boxes(self.output)

    def forward(self, images: Tensor, level: Tensor) -> Tensor:
        context = self.context(level)
        if self._zoom != 1:
            context = F.interpolate(context, scale_factor=self._zoom, mode="bilinear")
        return self.output(self.blend(self.detail(images) + context)).float()


def build_mask_head(cfg: CfgNode, channels: int, stride: int) -> MaskHead | None:
    """The head on a level of this shape, if MODEL.MASK_ON asks for one."""
    return MaskHead(channels, stride, cfg.MODEL.NUM_CLASSES) if cfg.MODEL.MASK_ON else None


def mask_losses(logits: Tensor, targets: list[Instances]) -> dict[str, Tensor]:
    """Cross-entropy and Dice, as means over the defects that have a shape.

    Each defect weighs the same, and only the pixels near its box count, since no others are ever used.

    Args:
        logits: of a `MaskHead`.
        targets: with `gt_masks`, as polygons or bitmaps. An empty one means that only the box is known.
    """
    height, width = (_STRIDE * side for side in logits.shape[2:])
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
