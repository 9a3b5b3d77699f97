"""From a detector's scored candidates to its detections."""

from typing import Any

from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torchvision.ops import batched_nms

MIN_SCORE = 0.001
_MAX_BEFORE_NMS = 3000


def select_batch(
    batched_inputs: list[dict[str, Any]], boxes: Tensor, scores: Tensor, nms_iou: float | None, limit: int
) -> list[dict[str, Instances]]:
    """Detectron2's outputs, scaled to each input's `height` and `width`, from B×K×4 and B×K×classes."""
    results = []
    for item, image_boxes, image_scores in zip(batched_inputs, boxes, scores, strict=True):
        height, width = item["image"].shape[1:]
        found = select_detections(image_boxes, image_scores, (height, width), nms_iou, limit)
        results.append(
            {"instances": detector_postprocess(found, item.get("height", height), item.get("width", width))}
        )
    return results


def select_detections(
    boxes: Tensor, scores: Tensor, image_size: tuple[int, ...], nms_iou: float | None, limit: int
) -> Instances:
    """The best (box, class) pairs of one image, from K×4 corners and K×classes scores."""
    classes = scores.shape[1]
    count = limit if nms_iou is None else max(limit, _MAX_BEFORE_NMS)
    best, pairs = scores.float().flatten().topk(min(count, scores.numel()))
    best, pairs = best[best > MIN_SCORE], pairs[best > MIN_SCORE]
    boxes, labels = boxes.float()[pairs // classes], pairs % classes
    found = Instances(image_size, pred_boxes=Boxes(boxes), scores=best, pred_classes=labels)
    return found if nms_iou is None else found[batched_nms(boxes, best, labels, nms_iou)[:limit]]
