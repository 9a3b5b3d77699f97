"""Boxes as tensors: a batch's true ones, padded so that losses need no loop, and their overlaps."""

from typing import NamedTuple

import torch
from detectron2.structures import Instances
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_EPSILON = 1e-7


class PaddedTargets(NamedTuple):
    """The true boxes of B images."""

    boxes: Tensor  # B×N×4 corners, zeros past each image's count; N is at least 1
    classes: Tensor  # B×N
    counts: list[int]

    @classmethod
    def of(cls, targets: list[Instances]) -> "PaddedTargets":
        def padded(rows: list[Tensor]) -> Tensor:
            spare = rows[0].new_zeros(1, *rows[0].shape[1:])
            return pad_sequence([*rows, spare], batch_first=True)[:-1]

        boxes, classes = [t.gt_boxes.tensor for t in targets], [t.gt_classes.long() for t in targets]
        return cls(padded(boxes), padded(classes), [len(target) for target in targets])


def box_extents(sizes: Tensor) -> Tensor:
    """From B×2 heights and widths to B×1×4: what corners that are shares of each image are multiplied by."""
    return sizes.flip(1).repeat(1, 2)[:, None]


def take(values: Tensor, cells: Tensor) -> Tensor:
    """The rows of B×K×n `values` that the B×Q `cells` name."""
    return values.gather(1, cells[..., None].expand(-1, -1, values.shape[2]))


def constant(values: object, like: Tensor) -> Tensor:
    """`like.new_tensor(values)`, without the wait for a GPU that this causes."""
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union of …×4 corners. It broadcasts, where torchvision's compares every pair."""

    def area(sides: Tensor) -> Tensor:
        return sides[..., 0] * sides[..., 1]

    shared = area((a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp(min=0))
    union = area(a[..., 2:] - a[..., :2]) + area(b[..., 2:] - b[..., :2]) - shared
    return shared / union.clamp(min=_EPSILON)


def duplicate_decay(overlaps: Tensor, sigma: float) -> Tensor:
    """Matrix NMS (Wang et al., SOLOv2): …×N factors for scores, from the …×N×N IoUs of boxes, best first.

    A box that is itself a duplicate counts less against the others.
    """
    squares = overlaps.triu(1).square()
    return torch.exp((squares.amax(-2)[..., None] - squares) / sigma).amin(-2)
