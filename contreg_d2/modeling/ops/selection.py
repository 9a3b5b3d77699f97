"""From a detector's scored candidates to its detections."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torchvision.ops import batched_nms, box_iou

from .boxes import duplicate_decay

MIN_SCORE = 0.001
_MAX_BEFORE_NMS = 3000


@dataclass(frozen=True)
class Suppression:
    """Non-maximum suppression within each class.

    Args:
        iou: a box that overlaps a better one by more than this is dropped.
        sigma: if above 0, a lesser overlap lowers the box's score, by Gaussian Matrix NMS of this width.
        vote: if above 0, each box left moves to the mean, by score, of all that overlap it by more.
    """

    iou: float
    sigma: float = 0.0
    vote: float = 0.0

    def __call__(self, found: Instances, limit: int) -> Instances:
        kept = self._suppress(found, limit)
        if self.vote:
            boxes, voters = kept.pred_boxes.tensor, found.pred_boxes.tensor
            near = (box_iou(boxes, voters) > self.vote) & (kept.pred_classes[:, None] == found.pred_classes)
            weights = near * found.scores
            totals = weights.sum(1, keepdim=True)
            # No matrix product, which mixed precision would round to whole pixels.
            kept.pred_boxes = Boxes(((weights[..., None] * voters).sum(1) / totals).where(totals > 0, boxes))
        return kept

    def _suppress(self, found: Instances, limit: int) -> Instances:
        found = found[
            batched_nms(found.pred_boxes.tensor, found.scores, found.pred_classes, self.iou)[:limit]
        ]
        if not self.sigma or not len(found):
            return found
        boxes, labels = found.pred_boxes.tensor, found.pred_classes
        overlaps = box_iou(boxes, boxes).nan_to_num() * (labels[:, None] == labels)
        found.scores = found.scores * duplicate_decay(overlaps, self.sigma)
        order = found.scores.argsort(descending=True, stable=True)
        return found[order[found.scores[order] > MIN_SCORE]]


def select_batch(
    batched_inputs: list[dict[str, Any]],
    boxes: Tensor,
    scores: Tensor,
    suppression: Suppression | None,
    limit: int,
) -> list[dict[str, Instances]]:
    """Detectron2's outputs, scaled to each input's `height` and `width`, from B×K×4 and B×K×classes."""
    results = []
    for item, image_boxes, image_scores in zip(batched_inputs, boxes, scores, strict=True):
        height, width = item["image"].shape[1:]
        found = select_detections(image_boxes, image_scores, (height, width), suppression, limit)
        results.append(
            {"instances": detector_postprocess(found, item.get("height", height), item.get("width", width))}
        )
    return results


def cut_masks(logits: Tensor, shares: Tensor, found: Instances) -> Tensor:
    """N×H×W bool: the masks of an image's detections, in its own pixels.

    Args:
        logits: classes×h×w, of the padded input.
        shares: how much of that input's height and width the image fills.
    """
    y, x = (torch.arange(side, device=logits.device) + 0.5 for side in found.image_size)
    places = torch.meshgrid(x / len(x) * shares[1], y / len(y) * shares[0], indexing="xy")
    grid = 2 * torch.stack(places, 2)[None] - 1
    resized = F.grid_sample(logits[None].float(), grid, padding_mode="border", align_corners=False)[0]
    x0, y0, x1, y1 = found.pred_boxes.tensor.T[:, :, None, None]
    return (
        (resized > 0)[found.pred_classes] & ((x0 <= x) & (x < x1)) & ((y0 <= y[:, None]) & (y[:, None] < y1))
    )


def select_detections(
    boxes: Tensor, scores: Tensor, image_size: tuple[int, ...], suppression: Suppression | None, limit: int
) -> Instances:
    """The best (box, class) pairs of one image, from K×4 corners and K×classes scores."""
    classes = scores.shape[1]
    count = limit if suppression is None else max(limit, _MAX_BEFORE_NMS)
    best, pairs = scores.float().flatten().topk(min(count, scores.numel()))
    best, pairs = best[best > MIN_SCORE], pairs[best > MIN_SCORE]
    boxes, labels = boxes.float()[pairs // classes], pairs % classes
    found = Instances(image_size, pred_boxes=Boxes(boxes), scores=best, pred_classes=labels)
    return found if suppression is None else suppression(found, limit)
