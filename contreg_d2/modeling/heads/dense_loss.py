"""YOLOv8's loss: task-aligned assignment, then class, CIoU and distribution focal terms."""

import torch
import torch.nn.functional as F
from detectron2.structures import Instances
from detectron2.utils import comm
from torch import Tensor

from contreg_d2.modeling.detector import mean_over_ranks
from contreg_d2.modeling.ops.overlaps import complete_iou
from contreg_d2.modeling.ops.targets import PaddedTargets

from .dense import BINS, DenseOutput

_GAINS = {"loss_box": 7.5, "loss_cls": 0.5, "loss_dfl": 1.5}
_POSITIVES = 10


def dense_losses(output: DenseOutput, targets: list[Instances]) -> dict[str, Tensor]:
    """The weighted terms, multiplied by the batch size of all ranks together."""
    truth = PaddedTargets.of(targets)
    owners, quality = assign(output, truth)
    class_targets = F.one_hot(truth.classes.gather(1, owners), output.logits.shape[2]) * quality[..., None]

    images, cells = quality.nonzero(as_tuple=True)
    boxes, weights = truth.boxes[images, owners[images, cells]], quality[images, cells]
    anchors = output.anchors[cells]
    distances = torch.cat([anchors - boxes[:, :2], boxes[:, 2:] - anchors], 1) / output.strides[cells]
    # Each distance is shared between its two nearest bins.
    bins = torch.arange(BINS, device=boxes.device)
    bin_targets = (1 - (distances.clamp(0, BINS - 1.01)[..., None] - bins).abs()).clamp(min=0)
    side_losses = -(bin_targets * output.side_logits[images, cells].log_softmax(2)).sum(2).mean(1)

    sums = {
        "loss_box": (weights * (1 - complete_iou(output.boxes[images, cells], boxes))).sum(),
        "loss_cls": F.binary_cross_entropy_with_logits(output.logits, class_targets, reduction="sum"),
        "loss_dfl": (weights * side_losses).sum(),
    }
    ranks = comm.get_world_size()
    scale = len(targets) * ranks / mean_over_ranks(weights.sum()).clamp(min=1 / ranks)
    return {name: _GAINS[name] * scale * total for name, total in sums.items()}


@torch.no_grad()
def assign(output: DenseOutput, truth: PaddedTargets) -> tuple[Tensor, Tensor]:
    """For each cell, B×K: the index of its object, and its class target, which is 0 for background."""
    boxes = truth.boxes[:, :, None]  # B×N×1×4
    inside = ((output.anchors > boxes[..., :2]) & (output.anchors < boxes[..., 2:])).all(3)
    overlap = complete_iou(output.boxes[:, None], boxes).clamp(min=0) * inside
    scores = output.logits.mT.gather(1, truth.classes[..., None].expand_as(overlap)).sigmoid()
    alignment = scores.sqrt() * overlap**6

    best = alignment.where(inside, -1).topk(min(_POSITIVES, inside.shape[2]), dim=2).indices
    claimed = torch.zeros_like(inside).scatter(2, best, True) & inside
    claims = claimed.sum(1)
    owners = torch.where(claims > 1, overlap.argmax(1), claimed.byte().argmax(1))
    positive = torch.zeros_like(inside).scatter(1, owners[:, None], claims[:, None] > 0)

    alignment, overlap = alignment * positive, overlap * positive
    quality = alignment * overlap.amax(2, keepdim=True) / (alignment.amax(2, keepdim=True) + 1e-9)
    return owners, quality.amax(1)
