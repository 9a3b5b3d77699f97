"""COCO's average precision, and the cap on the detections that count towards it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from contreg_d2.data.records import ImageRecord

from .matching import ANY_AREA, IOU_THRESHOLDS, Matcher

COCO_CAP = 100
_SIZES = {"APs": (0.0, 32.0**2), "APm": (32.0**2, 96.0**2), "APl": (96.0**2, np.inf)}
_AP50, _AP75 = 0, 5  # indices into IOU_THRESHOLDS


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
        APs, APm, APl: AP for boxes of up to 32², up to 96² and more square pixels.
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
