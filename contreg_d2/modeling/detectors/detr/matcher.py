"""One-to-one matching of queries to true boxes."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert

from contreg_d2.modeling.ops.overlaps import generalized_iou
from contreg_d2.modeling.ops.targets import PaddedTargets


@dataclass(frozen=True)
class TermWeights:
    """Used for the matching cost and for the loss alike."""

    classes: float
    l1: float
    giou: float


@torch.no_grad()
def hungarian_match(scores: Tensor, boxes: Tensor, truth: PaddedTargets, weights: TermWeights) -> Tensor:
    """The cheapest assignment, for every decoder layer and image from one batched cost.

    Args:
        scores: layers×B×Q×classes probabilities.
        boxes: layers×B×Q×4, centre and size as shares of the image.
        truth: with corners as shares of the image.

    Returns:
        4×matches: the layer, image, query and true box of each.
    """
    classes = truth.classes[None, :, None].expand(*scores.shape[:3], -1)
    true_corners = truth.boxes[:, None]
    cost = (
        weights.l1 * (boxes[..., None, :] - box_convert(true_corners, "xyxy", "cxcywh")).abs().sum(4)
        - weights.giou * generalized_iou(box_convert(boxes, "cxcywh", "xyxy")[..., None, :], true_corners)
        - weights.classes * scores.gather(3, classes)
    )
    # A diverged model must reach the loss, where the trainer names the term.
    costs = cost.nan_to_num(0.0, 0.0, 0.0).cpu().numpy()
    matches = []
    for layer, image in np.ndindex(costs.shape[:2]):
        queries, objects = linear_sum_assignment(costs[layer, image, :, : truth.counts[image]])
        matches.append([np.full_like(queries, layer), np.full_like(queries, image), queries, objects])
    return torch.from_numpy(np.concatenate(matches, axis=1)).to(boxes.device, non_blocking=True)
