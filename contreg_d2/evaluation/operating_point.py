"""Precision, recall, misses and false alarms at one confidence, and choosing that confidence."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

_WITHOUT_HITS = 0.5  # no confidence is better than another


@dataclass(frozen=True)
class ClassMatches:
    hits: np.ndarray  # the scores of correct detections, rising
    false_alarms: np.ndarray  # likewise
    true_boxes: int

    def counts(self, confidence: Any) -> tuple[Any, Any]:
        """Hits and false alarms that score at least `confidence`, a number or an array."""
        hits, alarms = (len(s) - np.searchsorted(s, confidence) for s in (self.hits, self.false_alarms))
        return hits, alarms


@dataclass(frozen=True)
class Matches:
    """A split's detections, matched to true boxes of their class at IoU 0.5."""

    classes: list[ClassMatches]
    images: int

    def best_f1_confidence(self) -> float:
        """The confidence of the highest F1, averaged over the classes that have boxes."""
        candidates = self._hit_scores()
        if not candidates.size:
            return _WITHOUT_HITS
        f1 = np.zeros(len(candidates))
        for matches in self._with_boxes():
            hits, alarms = matches.counts(candidates)
            f1 += 2 * hits / (hits + alarms + matches.true_boxes)
        return float(candidates[f1.argmax()])

    def confidence_for_recall(self, recall: float) -> float:
        """The highest confidence that finds this share of all defects or, failing that, as many as can be."""
        candidates = self._hit_scores()
        needed = math.ceil(recall * sum(matches.true_boxes for matches in self.classes) - 1e-9)
        return float(candidates[min(needed, len(candidates)) - 1]) if candidates.size else _WITHOUT_HITS

    def precision_recall(self, confidence: float) -> dict[str, float | None]:
        """On the 0-100 scale, averaged over the classes that have boxes."""
        counts = [(*matches.counts(confidence), matches.true_boxes) for matches in self._with_boxes()]
        precisions = [hits / max(1, hits + alarms) for hits, alarms, _ in counts]
        recalls = [hits / true_boxes for hits, _, true_boxes in counts]
        return {
            "precision": 100 * float(np.mean(precisions)) if counts else None,
            "recall": 100 * float(np.mean(recalls)) if counts else None,
            "confidence": confidence,
        }

    def inspection_figures(self, confidence: float) -> dict[str, float | None]:
        """Counted over all classes together, as an inspection line would."""
        hits, alarms = np.sum([matches.counts(confidence) for matches in self.classes], axis=0).tolist()
        true_boxes = sum(matches.true_boxes for matches in self.classes)
        return {
            "confidence": confidence,
            "recall": 100 * hits / true_boxes if true_boxes else None,
            "missed_per_image": (true_boxes - hits) / self.images,
            "false_alarms_per_image": alarms / self.images,
        }

    def _with_boxes(self) -> list[ClassMatches]:
        return [matches for matches in self.classes if matches.true_boxes]

    def _hit_scores(self) -> np.ndarray:
        return np.sort(np.concatenate([matches.hits for matches in self.classes]))[::-1]


def match_detections(truth: COCO, results: list[dict[str, Any]], max_detections: int) -> Matches:
    evaluation = COCOeval(truth, truth.loadRes(results) if results else COCO(), "bbox")
    evaluation.params.iouThrs = np.array([0.5])
    evaluation.params.areaRng = evaluation.params.areaRng[:1]
    evaluation.params.maxDets = [max_detections]
    evaluation.evaluate()
    classes = []
    for category_id in truth.getCatIds():
        images = [image for image in evaluation.evalImgs if image and image["category_id"] == category_id]
        scores = np.array([score for image in images for score in image["dtScores"]], float)
        matched = np.array([flag > 0 for image in images for flag in image["dtMatches"][0]], bool)
        counted = np.array([not flag for image in images for flag in image["dtIgnore"][0]], bool)
        true_boxes = sum(not flag for image in images for flag in image["gtIgnore"])
        classes.append(
            ClassMatches(np.sort(scores[matched & counted]), np.sort(scores[~matched & counted]), true_boxes)
        )
    return Matches(classes, len(truth.imgs))
