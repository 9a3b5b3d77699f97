"""Precision and recall of boxes: COCO's average precision, and the figures at one confidence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from contreg_d2.data.records import ImageRecord

from .matching import ANY_AREA, IOU_THRESHOLDS, UNMATCHED, Matcher

COCO_CAP = 100
_SIZES = {"APs": (0.0, 32.0**2), "APm": (32.0**2, 96.0**2), "APl": (96.0**2, np.inf)}
_AP50, _AP75 = 0, 5  # indices into IOU_THRESHOLDS
WITHOUT_HITS = 0.5  # a confidence to report at, where none is better than another
_MOST_SHIFT = 5e-4


@dataclass(frozen=True)
class ClassAP:
    """One class's average precision, from 0 to 100, or None if it has no true box."""

    AP: float | None
    AP50: float | None


@dataclass(frozen=True)
class AveragePrecision:
    """COCO's figures, from 0 to 100, or None where no true box defines one.

    Attributes:
        AP: the mean over classes and over the IoU thresholds from 0.5 to 0.95.
        AP50, AP75: at one IoU threshold.
        APs, APm, APl: AP for defects whose `area` is up to 32², up to 96² and more square pixels.
        per_class: by class name.
    """

    AP: float | None
    AP50: float | None
    AP75: float | None
    APs: float | None
    APm: float | None
    APl: float | None
    per_class: dict[str, ClassAP]


def average_precision(matcher: Matcher, class_names: Sequence[str]) -> AveragePrecision:
    """The figures that pycocotools gives for the matcher's boxes. Its classes index `class_names`."""

    def table(areas: tuple[float, float]) -> np.ndarray:
        """IoU thresholds × classes, NaN for a class without boxes."""
        values = np.full((len(IOU_THRESHOLDS), len(class_names)), np.nan)
        for row, iou in zip(values, IOU_THRESHOLDS, strict=True):
            for label, curve in matcher.precision_curves(iou, areas).items():
                row[label] = curve.mean()
        return values

    overall = table(ANY_AREA)
    return AveragePrecision(
        AP=_mean(overall),
        AP50=_mean(overall[_AP50]),
        AP75=_mean(overall[_AP75]),
        **{name: _mean(table(areas)) for name, areas in _SIZES.items()},
        per_class={
            name: ClassAP(_mean(own), _mean(own[_AP50]))
            for name, own in zip(class_names, overall.T, strict=True)
        },
    )


def detection_cap(records: Sequence[ImageRecord]) -> int:
    """How many detections of a class count in an image: COCO's 100, unless an image has more boxes."""
    most = max((len(record.boxes) for record in records), default=0)
    return COCO_CAP if most <= COCO_CAP else 2 * most


def within_cap(groups: np.ndarray, scores: np.ndarray, cap: int) -> np.ndarray:
    """Whether each of N detections is among the `cap` surest of its group, given as N integers."""
    order = np.lexsort((-scores, groups))
    places = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return (places < cap)[np.argsort(order)]


def _mean(values: np.ndarray) -> float | None:
    return None if np.isnan(values).all() else 100 * float(np.nanmean(values))


def just_below(score: float, scores: np.ndarray) -> float:
    """A threshold that `score` reaches, in a gap between `scores`. Rounding then moves none across it."""
    edges = np.append(np.unique([score, *scores[scores < score]])[::-1], 0)
    gaps = -np.diff(edges)
    wide = int(np.argmax(gaps >= max(1e-4 * score, 4e-6)))
    return float(edges[wide] - min(gaps[wide] / 2, _MOST_SHIFT))


@dataclass(frozen=True)
class ClassMatches:
    """One class's detections: the scores of its hits and of its false alarms, each in rising order."""

    hits: np.ndarray
    false_alarms: np.ndarray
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

    @classmethod
    def of(cls, matcher: Matcher, class_count: int, images: int) -> "Matches":
        """From the matcher of a split with that many classes and images."""
        matches = matcher.match()
        hits, false_alarms = matcher.hits(matches), matches == UNMATCHED
        classes = []
        for label in range(class_count):
            own = matcher.found.classes == label
            right, wrong = (np.sort(matcher.scores[own & kind]) for kind in (hits, false_alarms))
            classes.append(ClassMatches(right, wrong, len(matcher.images_of_boxes(label))))
        return cls(classes, images)

    @property
    def any_hit(self) -> bool:
        """Whether any detection found a box. If none did, no confidence can be chosen."""
        return any(matches.hits.size for matches in self.classes)

    def best_f1_confidence(self) -> float:
        """The confidence of the highest F1, averaged over the classes that have boxes."""
        candidates = self._hit_scores()
        if not candidates.size:
            return WITHOUT_HITS
        f1 = np.zeros(len(candidates))
        for matches in self._with_boxes():
            hits, alarms = matches.counts(candidates)
            f1 += 2 * hits / (hits + alarms + matches.true_boxes)
        return self._below(candidates[f1.argmax()])

    def confidence_for_recall(self, recall: float) -> float:
        """The highest confidence that finds this share of all defects or, failing that, as many as can be."""
        candidates = self._hit_scores()
        needed = math.ceil(recall * sum(matches.true_boxes for matches in self.classes) - 1e-9)
        return self._below(candidates[min(needed, len(candidates)) - 1]) if candidates.size else WITHOUT_HITS

    def precision_recall(self, confidence: float) -> dict[str, Any]:
        """Precision and recall at `confidence`, from 0 to 100, averaged over the classes that have boxes."""
        counts = [(*matches.counts(confidence), matches.true_boxes) for matches in self._with_boxes()]
        precisions = [hits / max(1, hits + alarms) for hits, alarms, _ in counts]
        recalls = [hits / true_boxes for hits, _, true_boxes in counts]
        return {
            "precision": 100 * float(np.mean(precisions)) if counts else None,
            "recall": 100 * float(np.mean(recalls)) if counts else None,
            "confidence": confidence,
        }

    def inspection_figures(self, confidence: float) -> dict[str, Any]:
        """Recall, misses and false alarms at `confidence`, over all classes together."""
        hits, alarms = np.sum([matches.counts(confidence) for matches in self.classes], axis=0).tolist()
        true_boxes = sum(matches.true_boxes for matches in self.classes)
        return {
            "confidence": confidence,
            "recall": 100 * hits / true_boxes if true_boxes else None,
            "missed_per_image": (true_boxes - hits) / self.images,
            "false_alarms_per_image": alarms / self.images,
        }

    def _below(self, score: float) -> float:
        return just_below(
            score, np.concatenate([s for own in self.classes for s in (own.hits, own.false_alarms)])
        )

    def _with_boxes(self) -> list[ClassMatches]:
        return [matches for matches in self.classes if matches.true_boxes]

    def _hit_scores(self) -> np.ndarray:
        return np.sort(np.concatenate([matches.hits for matches in self.classes]))[::-1]
