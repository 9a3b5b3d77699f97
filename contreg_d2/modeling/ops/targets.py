"""A batch's true boxes as padded tensors, so that losses need no loop over images."""

from typing import NamedTuple

import torch
from detectron2.structures import Instances
from torch import Tensor


class PaddedTargets(NamedTuple):
    """The true boxes of B images."""

    boxes: Tensor  # B×N×4 corners, zeros past each image's count; N is at least 1
    classes: Tensor  # B×N
    counts: list[int]

    @classmethod
    def of(cls, targets: list[Instances]) -> "PaddedTargets":
        counts = [len(target) for target in targets]
        boxes = targets[0].gt_boxes.tensor.new_zeros(len(targets), max(1, *counts), 4)
        classes = torch.zeros_like(boxes[..., 0], dtype=torch.int64)
        for image, (target, count) in enumerate(zip(targets, counts, strict=True)):
            boxes[image, :count] = target.gt_boxes.tensor
            classes[image, :count] = target.gt_classes
        return cls(boxes, classes, counts)


def box_extents(sizes: Tensor) -> Tensor:
    """From B×2 heights and widths to B×1×4: what corners that are shares of each image are multiplied by."""
    return sizes.flip(1).repeat(1, 2)[:, None]


def constant(values: object, like: Tensor) -> Tensor:
    """`like.new_tensor(values)`, without the wait for a GPU that this causes."""
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)
