"""YOLOv8's loss: task-aligned assignment, then class, CIoU and distribution focal terms."""

import torch
import torch.nn.functional as F
from detectron2.structures import Instances
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor
from torchvision.ops import complete_box_iou_loss

from contreg_d2.modeling.detector import mean_over_ranks
from contreg_d2.modeling.ops.targets import PaddedTargets

from .assignment import POSITIVES, assign, with_margin
from .dense import BINS, DenseOutput

_GPU_LOG_PERIOD = 20  # steps; logging waits for the device
_GAINS = {"loss_box": 7.5, "loss_cls": 0.5, "loss_dfl": 1.5}


def dense_losses(output: DenseOutput, targets: list[Instances]) -> dict[str, Tensor]:
    """The box, class and distribution losses of a `DenseHead`, times the batch size of all ranks together.

    Args:
        targets: for each image, `gt_boxes` in pixels and `gt_classes`. There may be none.
            With `gt_certainties`, a box's class target and its weight are multiplied by its own.
    """
    truth = PaddedTargets.of(targets)
    owners, quality = assign(output, truth)
    if any(target.has("gt_certainties") for target in targets):
        quality = quality * _certainties(targets, truth).gather(1, owners)
    class_targets = F.one_hot(truth.classes.gather(1, owners), output.logits.shape[2]) * quality[..., None]

    # As many cells as could be positive, since asking a GPU how many are would stall it. The rest weigh 0.
    chosen = quality.flatten().topk(min((POSITIVES + 1) * sum(truth.counts), quality.numel())).indices
    images, cells = chosen // quality.shape[1], chosen % quality.shape[1]
    boxes, weights = truth.boxes[images, owners[images, cells]], quality[images, cells]
    anchors = output.anchors[cells]
    distances = torch.cat([anchors - boxes[:, :2], boxes[:, 2:] - anchors], 1) / output.strides[cells]
    bin_targets = _bin_targets(distances, output.bins)
    side_losses = -(bin_targets * output.side_logits[images, cells].log_softmax(2)).sum(2).mean(1)

    predicted = output.boxes[images, cells]
    predicted, boxes = (part.where(weights[:, None] > 0, _unit_box(part)) for part in (predicted, boxes))
    if output.bins is not None:
        predicted, boxes = with_margin(predicted), with_margin(boxes)
    _log_unassigned(owners, quality, truth)
    sums = {
        "loss_box": (weights * complete_box_iou_loss(predicted, boxes)).sum(),
        "loss_cls": F.binary_cross_entropy_with_logits(output.logits, class_targets, reduction="sum"),
        "loss_dfl": (weights * side_losses).sum(),
    }
    ranks = comm.get_world_size()
    scale = len(targets) * ranks / mean_over_ranks(weights.sum()).clamp(min=1 / ranks)
    return {name: _GAINS[name] * scale * total for name, total in sums.items()}


def _certainties(targets: list[Instances], truth: PaddedTargets) -> Tensor:
    padded = torch.ones_like(truth.boxes[..., 0])
    for row, target in zip(padded, targets, strict=True):
        if target.has("gt_certainties"):
            row[: len(target)] = target.gt_certainties
    return padded


def _bin_targets(distances: Tensor, bins: Tensor | None) -> Tensor:
    """…×BINS: each distance, in cells, shared between its two nearest bins."""
    if bins is not None:  # to a fractional index
        below = (torch.searchsorted(bins, distances.contiguous()) - 1).clamp(0, BINS - 2)
        distances = below + (distances - bins[below]) / bins.diff()[below]
    indices = torch.arange(BINS, device=distances.device)
    return (1 - (distances.clamp(0, BINS - 1.01)[..., None] - indices).abs()).clamp(min=0)


def _unit_box(like: Tensor) -> Tensor:
    """Stands in where there is no box, whose loss would be undefined."""
    return torch.arange(4, device=like.device) // 2


def _log_unassigned(owners: Tensor, quality: Tensor, truth: PaddedTargets) -> None:
    """Such a box is trained as background."""
    try:
        storage = get_event_storage()
    except AssertionError:  # no trainer is running
        return
    if sum(truth.counts) and (quality.is_cpu or storage.iter % _GPU_LOG_PERIOD == 0):
        best = torch.zeros_like(truth.boxes[..., 0]).scatter_reduce(1, owners, quality, "amax")
        storage.put_scalar("unassigned_boxes", 1 - int((best > 0).sum()) / sum(truth.counts))
