"""Which detection found which box, by COCO's rules, and the counts and curves that follow."""

from dataclasses import dataclass

import numpy as np
from pycocotools.mask import iou as box_iou

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_LEVELS = np.linspace(0, 1, 101)
UNMATCHED = -1


@dataclass(frozen=True)
class Boxes:
    """N boxes, over any number of images."""

    images: np.ndarray  # indices
    classes: np.ndarray  # indices
    xywh: np.ndarray


class Matcher:
    """Finds the overlapping pairs once. Its methods take and give detections in the order of `found`."""

    def __init__(self, truth: Boxes, crowd: np.ndarray, found: Boxes, scores: np.ndarray) -> None:
        self.truth, self.crowd, self.found, self.scores = truth, crowd, found, scores
        self.ranking = np.lexsort((found.images, -scores))
        pairs = [np.empty((0, 3))]
        for image in np.intersect1d(truth.images, found.images):
            boxes, detections = np.flatnonzero(truth.images == image), np.flatnonzero(found.images == image)
            ious = box_iou(found.xywh[detections], truth.xywh[boxes], crowd[boxes].astype(np.uint8))
            rows, columns = np.nonzero(ious >= IOU_THRESHOLDS[0])
            pairs.append(np.column_stack([detections[rows], boxes[columns], ious[rows, columns]]))
        table = np.concatenate(pairs)
        detections, boxes = table[:, :2].T.astype(int)
        # The surest detection chooses first: a real box before a crowd, then the closest.
        order = np.lexsort((-boxes, -table[:, 2], crowd[boxes], np.argsort(self.ranking)[detections]))
        self._detections, self._boxes, self._ious = detections[order], boxes[order], table[order, 2]
        self._same_class = found.classes[self._detections] == truth.classes[self._boxes]

    def match(self, iou: float = 0.5, confidence: float = 0.0) -> np.ndarray:
        """For each detection, the index of the box of its class that it found, or UNMATCHED."""
        sure = self.scores[self._detections] >= confidence
        nothing = np.full(len(self.scores), UNMATCHED)
        return self._assign(self._same_class & sure & (self._ious >= iou), nothing)

    def confusion(self, class_count: int, confidence: float) -> np.ndarray:
        """Counts by true class (rows) and predicted class at IoU 0.5. The last of each is background.

        Only detections and boxes that found no partner of their own class pair up across classes.
        """
        sure = self.scores >= confidence
        matches = self.match(confidence=confidence)
        matches = self._assign(sure[self._detections] & ~self.crowd[self._boxes], matches)
        counts = np.zeros((class_count + 1, class_count + 1), int)
        hits = self.hits(matches)
        np.add.at(counts, (self.truth.classes[matches[hits]], self.found.classes[hits]), 1)
        np.add.at(counts, (class_count, self.found.classes[sure & (matches == UNMATCHED)]), 1)
        np.add.at(counts, (self.truth.classes[self.missed(matches)], class_count), 1)
        return counts

    def hits(self, matches: np.ndarray) -> np.ndarray:
        """Whether each detection found a real box. One on a crowd is neither a hit nor a false alarm."""
        return np.isin(matches, np.flatnonzero(~self.crowd))

    def missed(self, matches: np.ndarray) -> np.ndarray:
        return ~self.crowd & ~np.isin(np.arange(len(self.crowd)), matches)

    def ranked(self, iou: float) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """For each class that has boxes, its detections' images and whether each is a hit, surest first."""
        matches = self.match(iou)
        hits = self.hits(matches)
        counted = self.ranking[(hits | (matches == UNMATCHED))[self.ranking]]
        outcomes = {}
        for label in np.unique(self.truth.classes[~self.crowd]):
            own = counted[self.found.classes[counted] == label]
            outcomes[int(label)] = self.found.images[own], hits[own]
        return outcomes

    def images_of_boxes(self, label: int) -> np.ndarray:
        return self.truth.images[(self.truth.classes == label) & ~self.crowd]

    def precision_curves(self) -> dict[int, np.ndarray]:
        """For each class that has boxes, COCO's interpolated precision at RECALL_LEVELS and IoU 0.5."""
        curves = {}
        for label, (_, hits) in self.ranked(0.5).items():
            found = hits.cumsum()
            precision = np.append(found / np.arange(1, len(hits) + 1), 0)
            envelope = np.maximum.accumulate(precision[::-1])[::-1]
            curves[label] = envelope[np.searchsorted(found / len(self.images_of_boxes(label)), RECALL_LEVELS)]
        return curves

    def _assign(self, allowed: np.ndarray, matches: np.ndarray) -> np.ndarray:
        taken = set(matches[matches != UNMATCHED].tolist())
        for detection, box in zip(self._detections[allowed], self._boxes[allowed].tolist(), strict=True):
            if matches[detection] == UNMATCHED and (box not in taken or self.crowd[box]):
                matches[detection] = box
                taken.add(box)
        return matches
