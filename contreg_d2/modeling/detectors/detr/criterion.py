"""DETR's set loss, and the one-to-one matching of queries to true boxes that it rests on.

MODEL.DETR.CRITERION and MODEL.DETR.MATCHER name a class in each registry, which is built from the config.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.utils import comm
from detectron2.utils.registry import Registry
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou_loss

from contreg_d2.modeling.detector import mean_over_ranks
from contreg_d2.modeling.ops.boxes import PaddedTargets, constant, iou
from contreg_d2.schema.values import Rule, are_numbers, one_of, require

MATCHER_REGISTRY, CRITERION_REGISTRY = Registry("MATCHER"), Registry("CRITERION")
_TIE_BREAK = 1e-4
_COSTS = Rule(
    "[class, L1, GIoU], each 0 or more, or [] for the loss's weights",
    lambda v: len(v) in (0, 3) and are_numbers(v) and all(weight >= 0 for weight in v),
)


def check_criterion_keys(cfg: CfgNode) -> None:
    """Refuse a matcher or a criterion that is not registered."""
    require(cfg, "MODEL.DETR", "MATCHER", one_of([name for name, _ in MATCHER_REGISTRY]))
    require(cfg, "MODEL.DETR", "CRITERION", one_of([name for name, _ in CRITERION_REGISTRY]))
    require(cfg, "MODEL.DETR", "COST_WEIGHTS", _COSTS)


class TermWeights(NamedTuple):
    """Those of a matching cost, or of a loss."""

    classes: float
    l1: float
    giou: float

    @classmethod
    def of_loss(cls, cfg: CfgNode) -> "TermWeights":
        return cls(cfg.MODEL.DETR.CLASS_WEIGHT, cfg.MODEL.DETR.L1_WEIGHT, cfg.MODEL.DETR.GIOU_WEIGHT)


@MATCHER_REGISTRY.register()
class HungarianMatcher:
    """Gives each true box one query, at the least total `cost`. Build it with `cfg`, or by keyword.

    Both methods take `scores`, layers×B×Q×classes probabilities; `boxes`, layers×B×Q×4 centres and sizes;
    and `truth`, with B×N×4 corners. All boxes are in shares of the image.
    """

    @configurable
    def __init__(self, *, weights: TermWeights) -> None:
        self.weights = weights

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {"weights": TermWeights(*(cfg.MODEL.DETR.COST_WEIGHTS or TermWeights.of_loss(cfg)))}

    def cost(self, scores: Tensor, boxes: Tensor, truth: PaddedTargets) -> Tensor:
        """layers×B×Q×N: the cost of each query for each true box."""
        true_corners, weights = truth.boxes[:, None], self.weights
        pairs = torch.broadcast_tensors(box_convert(boxes, "cxcywh", "xyxy")[..., None, :], true_corners)
        return (
            weights.l1 * (boxes[..., None, :] - box_convert(true_corners, "xyxy", "cxcywh")).abs().sum(4)
            + weights.giou * (generalized_box_iou_loss(*pairs) - 1)
            - weights.classes * _of_true_classes(scores, truth)
        )

    @torch.no_grad()
    def __call__(self, scores: Tensor, boxes: Tensor, truth: PaddedTargets) -> Tensor:
        """4×matches: the layer, image, query and true box of each. By layer, and as many for each layer."""
        # A diverged model must reach the loss, where the trainer names the term.
        costs = self.cost(scores, boxes, truth).nan_to_num(0.0, 0.0, 0.0).cpu().numpy()
        matches = []
        for layer, image in np.ndindex(costs.shape[:2]):
            queries, objects = linear_sum_assignment(costs[layer, image, :, : truth.counts[image]])
            matches.append([np.full_like(queries, layer), np.full_like(queries, image), queries, objects])
        return torch.from_numpy(np.concatenate(matches, axis=1)).to(boxes.device, non_blocking=True)


@MATCHER_REGISTRY.register()
class QualityMatcher(HungarianMatcher):
    """Gives each true box the query with the highest product of score and IoU, one to one.

    DETR's cost prefers the closest of several near copies, whatever its score. Which one that is changes from
    step to step, so the scores learn noise. Here that cost only decides among queries that miss the box.
    """

    def cost(self, scores: Tensor, boxes: Tensor, truth: PaddedTargets) -> Tensor:
        overlaps = iou(box_convert(boxes, "cxcywh", "xyxy")[..., None, :], truth.boxes[:, None])
        return _TIE_BREAK * super().cost(scores, boxes, truth) - _of_true_classes(scores, truth) * overlaps


def _of_true_classes(scores: Tensor, truth: PaddedTargets) -> Tensor:
    return scores.gather(3, truth.classes[None, :, None].expand(*scores.shape[:3], -1))


@CRITERION_REGISTRY.register()
class SetCriterion:
    """DETR's loss over the matches of `matcher`. Build it with `cfg`, or by keyword.

    With `iou_aware`, classes are sigmoids that learn their box's IoU. Without it they are DETR's softmax,
    and the detector has one more logit, for "no object".
    """

    @configurable
    def __init__(
        self, *, matcher: HungarianMatcher, weights: TermWeights, no_object_weight: float, iou_aware: bool
    ) -> None:
        self.matcher, self.weights = matcher, weights
        self.no_object_weight, self.iou_aware = no_object_weight, iou_aware

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        keys = cfg.MODEL.DETR
        return {
            "matcher": MATCHER_REGISTRY.get(keys.MATCHER)(cfg),
            "weights": TermWeights.of_loss(cfg),
            "no_object_weight": keys.NO_OBJECT_WEIGHT,
            "iou_aware": keys.CLASS_LOSS == "iou_aware",
        }

    def scores(self, logits: Tensor) -> Tensor:
        """Each class's probability."""
        return logits.sigmoid() if self.iou_aware else logits.softmax(-1)[..., :-1]

    def __call__(self, logits: Tensor, boxes: Tensor, truth: PaddedTargets) -> dict[str, Tensor]:
        """Weighted terms: `loss_ce`, `loss_bbox`, `loss_giou`, and `loss_ce_0` and so on for earlier layers.

        The arguments are shaped as for the matcher.
        """
        layers, images, queries, objects = self.matcher(self.scores(logits), boxes, truth)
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
