"""DETR's set loss, and the one-to-one matching of queries to true boxes that it rests on."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.utils import comm
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou_loss

from contreg_d2.modeling.detector import mean_over_ranks
from contreg_d2.modeling.ops.boxes import PaddedTargets, constant, iou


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
    pairs = torch.broadcast_tensors(box_convert(boxes, "cxcywh", "xyxy")[..., None, :], true_corners)
    cost = (
        weights.l1 * (boxes[..., None, :] - box_convert(true_corners, "xyxy", "cxcywh")).abs().sum(4)
        + weights.giou * (generalized_box_iou_loss(*pairs) - 1)
        - weights.classes * scores.gather(3, classes)
    )
    # A diverged model must reach the loss, where the trainer names the term.
    costs = cost.nan_to_num(0.0, 0.0, 0.0).cpu().numpy()
    matches = []
    for layer, image in np.ndindex(costs.shape[:2]):
        queries, objects = linear_sum_assignment(costs[layer, image, :, : truth.counts[image]])
        matches.append([np.full_like(queries, layer), np.full_like(queries, image), queries, objects])
    return torch.from_numpy(np.concatenate(matches, axis=1)).to(boxes.device, non_blocking=True)


@dataclass(frozen=True)
class SetCriterion:
    """With `iou_aware`, classes are sigmoids that learn their box's IoU, in place of DETR's softmax."""

    weights: TermWeights
    no_object_weight: float
    iou_aware: bool

    def scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.iou_aware else logits.softmax(-1)[..., :-1]

    def __call__(self, logits: Tensor, boxes: Tensor, truth: PaddedTargets) -> dict[str, Tensor]:
        """Weighted terms: `loss_ce`, `loss_bbox`, `loss_giou`, and `loss_ce_0` and so on for earlier layers.

        The arguments are shaped as for `hungarian_match`.
        """
        layers, images, queries, objects = hungarian_match(self.scores(logits), boxes, truth, self.weights)
        matched = (layers, images, queries)
        corners, true_corners = box_convert(boxes[matched], "cxcywh", "xyxy"), truth.boxes[images, objects]
        classes = truth.classes[images, objects]
        box_count = mean_over_ranks(constant(sum(truth.counts), boxes)).clamp(min=1 / comm.get_world_size())

        def by_layer(values: Tensor) -> Tensor:
            return values.view(len(boxes), len(values) // len(boxes)).sum(1) / box_count

        if self.iou_aware:
            overlaps = iou(corners, true_corners).detach()
            class_loss = self._iou_aware_loss(logits, (*matched, classes), overlaps) / box_count
        else:
            class_loss = self._softmax_loss(logits, matched, classes)
        distances = (boxes[matched] - box_convert(true_corners, "xyxy", "cxcywh")).abs().sum(1)
        terms = {
            "loss_ce": self.weights.classes * class_loss,
            "loss_bbox": self.weights.l1 * by_layer(distances),
            "loss_giou": self.weights.giou * by_layer(generalized_box_iou_loss(corners, true_corners, eps=0)),
        }
        suffixes = [*(f"_{layer}" for layer in range(len(boxes) - 1)), ""]
        return {name + suffix: term[i] for name, term in terms.items() for i, suffix in enumerate(suffixes)}

    def _softmax_loss(self, logits: Tensor, matched: tuple[Tensor, ...], classes: Tensor) -> Tensor:
        no_object = logits.shape[3] - 1
        targets = torch.full_like(logits[..., 0], no_object, dtype=torch.int64).index_put(matched, classes)
        weights = torch.where(targets == no_object, self.no_object_weight, 1.0)
        losses = -logits.log_softmax(3).gather(3, targets[..., None])[..., 0]
        return (weights * losses).sum((1, 2)) / mean_over_ranks(weights.sum((1, 2)))

    @staticmethod
    def _iou_aware_loss(logits: Tensor, positives: tuple[Tensor, ...], overlaps: Tensor) -> Tensor:
        """Cross-entropy towards the IoU, with easy negatives weighted down as in the focal loss."""
        targets = torch.zeros_like(logits).index_put(positives, overlaps)
        weights = logits.detach().sigmoid().square().index_put(positives, torch.ones_like(overlaps))
        return F.binary_cross_entropy_with_logits(logits, targets, weights, reduction="none").sum((1, 2, 3))
