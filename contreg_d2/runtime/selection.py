"""From a network's scored candidates to its detections in one window."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MIN_SCORE = 0.001
_MAX_BEFORE_NMS = 3000
_BLOCK = 128  # boxes compared at once: few enough that a block's overlaps stay in the cache


class Found(NamedTuple):
    """Detections as bare arrays, best first: N×4 corners, N scores and N class indices."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def take(self, index: np.ndarray | slice) -> "Found":
        """Those that a slice, a mask or an array of positions picks."""
        return Found(self.boxes[index], self.scores[index], self.labels[index])


@dataclass(frozen=True)
class Cap:
    """How many detections to keep: the best `count`, and beyond them all that score `keep_above` or more."""

    count: int
    keep_above: float = np.inf

    def of(self, scores: np.ndarray) -> int:
        """The number to keep, of detections with these scores."""
        return max(self.count, int(np.count_nonzero(scores >= self.keep_above)))


def select(
    boxes: np.ndarray, scores: np.ndarray, cap: Cap, iou: float | None, sigma: float = 0.0, vote: float = 0.0
) -> Found:
    """The best (box, class) pairs of one window.

    Args:
        boxes: K×4 corners.
        scores: K×classes, from 0 to 1.
        cap: how many to keep.
        iou: a box goes if it overlaps a better one of its class by more. None keeps duplicates.
        sigma: above 0, the boxes that stay are scored down for their overlaps. See `suppress`.
        vote: above 0, each of them moves to the mean, by score, of the pairs that overlap it by more.
    """
    classes, flat = scores.shape[1], scores.ravel()
    pairs = np.flatnonzero(flat > MIN_SCORE)
    count = max(cap.of(flat[pairs]), 0 if iou is None else _MAX_BEFORE_NMS)
    if len(pairs) > count:
        pairs = np.sort(pairs[np.argpartition(-flat[pairs], count)[:count]])
    pairs = pairs[np.argsort(-flat[pairs], kind="stable")]
    found = Found(boxes[pairs // classes], flat[pairs], pairs % classes)
    if iou is None:
        return found
    strong = int(np.count_nonzero(found.scores >= cap.keep_above))
    kept, decay = suppress(found.boxes, found.labels, iou, sigma, cap.count, strong)
    boxes = _voted(found, kept, vote) if vote else found.boxes[kept]
    found = Found(boxes, found.scores[kept] * decay, found.labels[kept])
    order = np.argsort(-found.scores, kind="stable")
    return found.take(order[found.scores[order] > MIN_SCORE])


def suppress(
    boxes: np.ndarray,
    labels: np.ndarray,
    iou: float,
    sigma: float = 0.0,
    limit: float = np.inf,
    sure: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Non-maximum suppression within each class: the positions of the boxes that stay, and a factor for each.

    With a `sigma`, the factor is that of Matrix NMS (Wang et al., SOLOv2) among those that stay: the least
    exp((c² − o²) / sigma) over the better boxes, where o is the IoU with such a box and c is that box's own
    highest IoU with a better one. Otherwise it is 1.

    Args:
        boxes: N×4 corners, best first.
        labels: N classes.
        limit: stop once this many stay,
        sure: but not before this many of the boxes were looked at.
    """
    kept, crowding, decay = np.empty(0, int), np.empty(0, boxes.dtype), np.empty(0, boxes.dtype)
    for start in range(0, len(boxes), _BLOCK):
        if len(kept) >= limit and start >= sure:
            break
        block = np.arange(start, min(start + _BLOCK, len(boxes)))
        block = block[~(_class_overlaps(boxes, labels, kept, block) > iou).any(0)]
        clashes = np.triu(_class_overlaps(boxes, labels, block, block) > iou, 1)
        stays = np.ones(len(block), bool)
        for index in np.flatnonzero(clashes.any(1)):
            if stays[index]:
                stays[clashes[index]] = False
        block = block[stays]
        block = block[(len(kept) + np.arange(len(block)) < limit) | (block < sure)]
        kept = np.concatenate([kept, block])
        if sigma and len(block):
            squares = (_class_overlaps(boxes, labels, kept, block) * (kept[:, None] < block)) ** 2
            crowding = np.concatenate([crowding, squares.max(0)])
            decay = np.concatenate([decay, np.exp((crowding[:, None] - squares).min(0) / sigma)])
    return kept, decay if sigma else np.ones(len(kept), boxes.dtype)


def box_overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The N×M IoUs of N×4 and M×4 corners. Empty boxes overlap nothing."""
    (ax0, ay0, ax1, ay1), (bx0, by0, bx1, by1) = first.T[:, :, None], np.ascontiguousarray(second.T)
    shared = np.maximum(np.minimum(ax1, bx1) - np.maximum(ax0, bx0), 0)
    shared *= np.maximum(np.minimum(ay1, by1) - np.maximum(ay0, by0), 0)
    return shared / np.maximum((ax1 - ax0) * (ay1 - ay0) + (bx1 - bx0) * (by1 - by0) - shared, 1e-9)


def _voted(found: Found, kept: np.ndarray, iou: float) -> np.ndarray:
    """Box voting (Gidaris and Komodakis, 2015) for the boxes at the positions `kept`."""
    boxes, voters = found.boxes[kept], np.arange(len(found.boxes))
    for start in range(0, len(kept), _BLOCK):
        block = slice(start, start + _BLOCK)
        weights = (_class_overlaps(found.boxes, found.labels, kept[block], voters) > iou) * found.scores
        totals = weights.sum(1, keepdims=True)
        np.divide(weights @ found.boxes, totals, out=boxes[block], where=totals > 0)
    return boxes


def _class_overlaps(
    boxes: np.ndarray, labels: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    return box_overlaps(boxes[rows], boxes[columns]) * (labels[rows, None] == labels[columns])
