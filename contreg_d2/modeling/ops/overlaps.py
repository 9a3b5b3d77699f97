"""Overlap measures between …×4 corner boxes. They broadcast, for matching; torchvision's losses do not."""

import math

import torch
from torch import Tensor

_EPSILON = 1e-7


def _sides(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def _iou_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    shared = _area((a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp(min=0))
    union = (_area(_sides(a)) + _area(_sides(b)) - shared).clamp(min=_EPSILON)
    return shared / union, union


def _hull_sides(a: Tensor, b: Tensor) -> Tensor:
    return a[..., 2:].maximum(b[..., 2:]) - a[..., :2].minimum(b[..., :2])


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union."""
    return _iou_and_union(a, b)[0]


def generalized_iou(a: Tensor, b: Tensor) -> Tensor:
    """IoU less the share of the two boxes' hull that neither covers."""
    overlap, union = _iou_and_union(a, b)
    hull = _area(_hull_sides(a, b)).clamp(min=_EPSILON)
    return overlap - (hull - union) / hull


def complete_iou(a: Tensor, b: Tensor) -> Tensor:
    """IoU less a penalty for the distance between centres, and one for unlike proportions."""
    overlap = iou(a, b)
    offset = (a[..., :2] + a[..., 2:] - b[..., :2] - b[..., 2:]) / 2
    distance = offset.square().sum(-1) / (_hull_sides(a, b).square().sum(-1) + _EPSILON)
    angle_a, angle_b = (torch.atan(s[..., 0] / (s[..., 1] + _EPSILON)) for s in (_sides(a), _sides(b)))
    shape = 4 / math.pi**2 * (angle_a - angle_b).square()
    return overlap - distance - shape * (shape / (1 - overlap + shape + _EPSILON)).detach()


def duplicate_decay(overlaps: Tensor, sigma: float) -> Tensor:
    """Matrix NMS (Wang et al., SOLOv2): …×N factors for scores, from the …×N×N IoUs of boxes, best first.

    A box that is itself a duplicate counts less against the others.
    """
    squares = overlaps.triu(1).square()
    return torch.exp((squares.amax(-2)[..., None] - squares) / sigma).amin(-2)
