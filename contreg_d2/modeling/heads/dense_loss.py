"""YOLOv8's loss: task-aligned assignment, then class, CIoU and distribution focal terms.

Each box claims the ten candidate cells that predict it best. Under "centre", which is YOLOv8's rule, a
candidate has its centre inside the box, so a box thinner than a cell may have none. Under "overlap" any cell
that the box touches is a candidate, and every box keeps at least one.
"""

import torch
import torch.nn.functional as F
from detectron2.structures import Instances
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor
from torchvision.ops import complete_box_iou_loss

from contreg_d2.modeling.detector import mean_over_ranks
from contreg_d2.modeling.ops.boxes import PaddedTargets, iou

from .dense import BINS, DenseOutput

_GPU_LOG_PERIOD = 20  # steps; logging waits for the device
_GAINS = {"loss_box": 7.5, "loss_cls": 0.5, "loss_dfl": 1.5}
POSITIVES = 10
_ROUNDS = 4  # in which boxes without a cell ask for one; two may ask for the same
_MARGIN = 1.0  # pixels
_LEAST_QUALITY = 0.2  # of a box's best cell: at first its IoU is near 0, and would leave nothing to learn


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


def with_margin(boxes: Tensor) -> Tensor:
    """…×4 corners grown by a pixel, so that missing a thin box by little still counts as overlap."""
    return torch.cat([boxes[..., :2] - _MARGIN, boxes[..., 2:] + _MARGIN], -1)


@torch.no_grad()
def assign(output: DenseOutput, truth: PaddedTargets) -> tuple[Tensor, Tensor]:
    """For each cell, B×K: the index of its box, and its class target, which is 0 for background."""
    owners = torch.zeros_like(output.logits[..., 0], dtype=torch.int64)
    quality = torch.zeros_like(output.logits[..., 0])
    # An image at a time, or one crowded image would make the whole batch pay for its boxes.
    for image, count in enumerate(truth.counts):
        if count:
            boxes, classes = truth.boxes[image, :count], truth.classes[image, :count]
            rule = _by_centre if output.bins is None else _by_overlap
            owners[image], quality[image] = rule(output, image, boxes, classes)
    return owners, quality


def _by_centre(output: DenseOutput, image: int, boxes: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    inside = _within(output.anchors, boxes, 0.0)
    rows, cells = _pairs_to_score(inside)
    overlap, alignment = (torch.zeros_like(inside, dtype=boxes.dtype) for _ in range(2))
    costs = complete_box_iou_loss(*torch.broadcast_tensors(output.boxes[image][cells], boxes[rows]))
    overlap[rows, cells] = pairs = (1 - costs).clamp(min=0)
    alignment[rows, cells] = output.logits[image][cells, classes[rows]].sigmoid().sqrt() * pairs**6
    overlap, alignment = overlap * inside, alignment * inside
    claimed = _claims(alignment.where(inside, -1), inside)
    claims = claimed.sum(0)
    owners = torch.where(claims > 1, overlap.max(0).indices, claimed.byte().max(0).indices)
    positive = torch.zeros_like(inside).scatter(0, owners[None], claims[None] > 0)
    alignment, overlap = alignment * positive, overlap * positive
    quality = alignment * overlap.amax(1, keepdim=True) / (alignment.amax(1, keepdim=True) + 1e-9)
    return owners, quality.amax(0)


def _by_overlap(output: DenseOutput, image: int, boxes: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    touched = _within(output.anchors, boxes, output.strides[:, 0] / 2)
    rows, cells = _pairs_to_score(touched)
    overlap, alignment = (torch.zeros_like(touched, dtype=boxes.dtype) for _ in range(2))
    pairs = iou(with_margin(output.boxes[image][cells]), with_margin(boxes[rows])).clamp(min=1e-6)
    overlap[rows, cells] = pairs
    # In logarithms, since the sixth power of a thin box's first IoU is below any epsilon.
    alignment[rows, cells] = F.logsigmoid(output.logits[image][cells, classes[rows]]) / 2 + 6 * pairs.log()
    alignment = alignment.where(touched, -torch.inf)
    best, owners = overlap.where(_claims(alignment, touched), 0).max(0)
    owners, positive = _leave_no_box_out(alignment, owners, best > 0)

    def best_of_owner(values: Tensor) -> Tensor:
        highest = values.new_full((len(boxes),), -torch.inf)
        return highest.scatter_reduce(0, owners, values.where(positive, -torch.inf), "amax")[owners]

    alignment, overlap = (values.gather(0, owners[None])[0] for values in (alignment, overlap))
    quality = (alignment - best_of_owner(alignment)).exp() * best_of_owner(overlap).clamp(min=_LEAST_QUALITY)
    return owners, quality.where(positive, 0)


def _leave_no_box_out(alignment: Tensor, owners: Tensor, positive: Tensor) -> tuple[Tensor, Tensor]:
    """A box that lost every cell to its neighbours takes the best one that no other box depends on."""
    rows = torch.arange(len(alignment), device=owners.device)
    for _ in range(_ROUNDS):
        counts = torch.zeros_like(rows).scatter_add(0, owners, positive.long())
        if counts.is_cpu and counts.all():
            break
        best, cells = alignment.where(~positive | (counts[owners] > 1), -torch.inf).max(1)
        askers = rows.where((counts == 0) & best.isfinite(), -1)
        takers = torch.full_like(owners, -1).scatter_reduce(0, cells, askers, "amax")
        owners, positive = takers.where(takers >= 0, owners), positive | (takers >= 0)
    return owners, positive


def _pairs_to_score(candidates: Tensor) -> tuple[Tensor, ...]:
    """Indices of boxes and cells. On a GPU, scoring all costs less than waiting to hear which are needed."""
    return candidates.nonzero(as_tuple=True) if candidates.is_cpu else _every_pair(candidates)


def _every_pair(candidates: Tensor) -> tuple[Tensor, ...]:
    rows, cells = (torch.arange(count, device=candidates.device) for count in candidates.shape)
    return rows[:, None], cells[None]


def _within(anchors: Tensor, boxes: Tensor, reach: Tensor | float) -> Tensor:
    """N×K bool: the cells whose centre is inside each box, or less than `reach` outside it."""
    (x, y), (x0, y0, x1, y1) = anchors.T, boxes.T[:, :, None]
    return (x + reach > x0) & (x - reach < x1) & (y + reach > y0) & (y - reach < y1)


def _claims(alignment: Tensor, candidates: Tensor) -> Tensor:
    best = alignment.topk(min(POSITIVES, alignment.shape[1]), dim=1).indices
    return torch.zeros_like(candidates).scatter(1, best, True) & candidates
