"""A model's scores on a split, as results.json holds them, and how they come about."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from contreg_d2.data.records import Category, ImageRecord
from contreg_d2.runtime.detections import Detections
from contreg_d2.runtime.outlines import Mask

from .matching import Matcher, label_masks, outlined
from .parts import JudgedSplit, Parts
from .precision import (
    AveragePrecision,
    ClassAP,
    Matches,
    average_precision,
    detection_cap,
    within_cap,
)

MASK_METRICS = ("segm.AP50", "segm.AP", "segm.mIoU")  # for `SplitScores.metric`


@dataclass(frozen=True)
class OperatingPoint:
    """Misses and false alarms at the confidence that was chosen for `target_recall`, a share, on val.

    `recall` runs from 0 to 100, over all classes together.
    """

    target_recall: float
    confidence: float
    recall: float | None
    missed_per_image: float
    false_alarms_per_image: float


@dataclass(frozen=True)
class RuleScores:
    """How well the defects that a model's stored rule reports match the true boxes, at IoU 0.5.

    `precision` and `recall` run from 0 to 100, and are means over the classes that have boxes.
    """

    precision: float | None
    recall: float | None
    missed_per_image: float
    false_alarms_per_image: float


@dataclass(frozen=True)
class Unleaked:
    """A split's scores on the `images` that are left without the `leaked` ones, whose parts training saw."""

    leaked: int
    images: int
    AP: float | None
    AP50: float | None
    escape_rate: float | None
    stopped_rate: float | None
    auroc: float | None


@dataclass(frozen=True)
class MaskScores:
    """How well masks match the labels' outlines, from 0 to 100.

    Attributes:
        AP, AP50, AP75: COCO's, with the IoU of masks.
        mIoU: the mean of the IoUs of the background and of each class, over all pixels of the split. A pixel
            has the class of the surest detection on it that reaches the split's `confidence`.
        defect_mIoU: the same without the background, which is nearly always right.
        per_class: the AP, AP50 and IoU, by class name.
    """

    AP: float | None
    AP50: float | None
    AP75: float | None
    mIoU: float | None
    defect_mIoU: float | None
    per_class: dict[str, dict[str, float | None]]


@dataclass(frozen=True)
class SplitScores(AveragePrecision):
    """All of a model's scores on one split.

    Attributes:
        precision, recall: from 0 to 100, at IoU 0.5 and `confidence`, over the classes that have boxes.
        confidence: the one with the best F1 on val.
        max_detections: how many detections of a class counted in an image; pycocotools' `maxDets`.
        stored_rule: None for a model without a rule.
        parts: None if they are not known.
        without_leaks: None unless the model trained on parts that the split shows.
        segm: None unless the model gives masks and the split has outlines.
    """

    precision: float | None
    recall: float | None
    confidence: float
    operating_point: OperatingPoint
    max_detections: int
    stored_rule: RuleScores | None
    parts: Parts | None
    without_leaks: Unleaked | None
    segm: MaskScores | None = None

    def metric(self, name: str) -> float | None:
        """A figure by its key in results.json, such as "AP50" or "segm.mIoU"."""
        if name.startswith("segm."):
            return getattr(self.segm, name.removeprefix("segm.")) if self.segm else None
        return getattr(self, name)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "SplitScores":
        """From a split's entry in results.json."""
        nested = {
            "per_class": {name: ClassAP(**own) for name, own in content["per_class"].items()},
            "operating_point": OperatingPoint(**content["operating_point"]),
            "stored_rule": content["stored_rule"] and RuleScores(**content["stored_rule"]),
            "parts": content["parts"] and Parts.from_json(content["parts"]),
            "without_leaks": content["without_leaks"] and Unleaked(**content["without_leaks"]),
            "segm": content.get("segm") and MaskScores(**content["segm"]),
        }
        return cls(**{**content, **nested})


Results = Mapping[str, SplitScores]  # by split


class MatchedSplit:
    """A split's detections, matched to its true boxes.

    Args:
        found: the detections in each of `records`.
        categories: the model's classes. A true box whose class index lies past them is left out.
        cap: how many detections of a class count in an image. By default, `detection_cap(records)`.

    Attributes:
        records, found: what is left of them, which is what the COCO files hold.
    """

    def __init__(
        self,
        records: Sequence[ImageRecord],
        found: Sequence[Detections],
        categories: Sequence[Category],
        cap: int | None = None,
    ) -> None:
        self.categories, self.class_names = list(categories), [category.name for category in categories]
        self.records = [keep_boxes(record, record.classes < len(categories)) for record in records]
        self.cap = cap or detection_cap(self.records)
        self.found = [
            own[within_cap(own.labels, own.scores, self.cap)] if len(own) > self.cap else own for own in found
        ]
        self.matcher = Matcher.of(self.records, self.found)
        self.matches = Matches.of(self.matcher, len(categories), len(records))

    @cached_property
    def average_precision(self) -> AveragePrecision:
        """COCO's figures."""
        return average_precision(self.matcher, self.class_names)

    @cached_property
    def true_masks(self) -> list[list[Mask]] | None:
        """The masks of each record's labels. None unless the model gives masks and a label has an outline."""
        if all(own.shapes is None for own in self.found) or not any(outlined(r).any() for r in self.records):
            return None
        return [label_masks(record) for record in self.records]

    def mask_scores(self, confidence: float) -> MaskScores | None:
        """The figures of the masks, if there are `true_masks`. `confidence` is that of the IoUs."""
        if self.true_masks is None:
            return None
        figures = average_precision(Matcher.of(self.records, self.found, self.true_masks), self.class_names)
        counts = [
            _pixel_counts(record, masks, found.above(confidence), len(self.categories))
            for record, masks, found in zip(self.records, self.true_masks, self.found, strict=True)
        ]
        shared, whole = np.sum(counts, 0)
        ious = [
            100 * float(both / either) if either else None for both, either in zip(shared, whole, strict=True)
        ]
        known = ([iou for iou in own if iou is not None] for own in (ious, ious[:-1]))
        mean, defect_mean = (float(np.mean(own)) if own else None for own in known)
        classes = zip(figures.per_class.items(), ious, strict=False)
        per_class = {name: vars(own) | {"IoU": iou} for (name, own), iou in classes}
        return MaskScores(figures.AP, figures.AP50, figures.AP75, mean, defect_mean, per_class)


def _pixel_counts(record: ImageRecord, masks: list[Mask], found: Detections, classes: int) -> np.ndarray:
    """2×(classes + 1): each class's pixels in both labels and detections, and in either. Background is last.

    Crowds, and boxes without an outline, are left out: it is not known which of their pixels are defective.
    """
    known, counts = outlined(record) & ~record.crowd, np.zeros((2, classes + 1), int)
    unknown = taken = Mask.union(compress(masks, ~known))
    claimed: list[list[Mask]] = [[] for _ in range(classes)]
    for label, mask in zip(found.labels, found.masks or (), strict=False):
        claimed[label].append(mask - taken)
        taken = Mask.union([taken, mask])
    for label in {*record.classes, *found.labels}:
        true = Mask.union(compress(masks, known & (record.classes == label))) - unknown
        own = Mask.union(claimed[label])
        counts[:, label] = (true & own).area, Mask.union([true, own]).area
    true = Mask.union(masks)
    counts[:, -1] = record.height * record.width - np.array(
        [Mask.union([true, taken]).area, (true & taken).area]
    )
    return counts


@dataclass(frozen=True)
class Thresholds:
    """The confidence of the best mean F1, and the highest that finds `target_recall` of all defects."""

    best_f1: float
    for_recall: float
    target_recall: float

    @classmethod
    def choose(cls, matches: Matches, target_recall: float) -> "Thresholds":
        """From the matches on validation images."""
        return cls(matches.best_f1_confidence(), matches.confidence_for_recall(target_recall), target_recall)


def split_scores(
    matched: MatchedSplit, judged: JudgedSplit | None, thresholds: Thresholds, leaked: Sequence[bool] = ()
) -> SplitScores:
    """A split's entry in results.json.

    Args:
        judged: None for a model without a rule.
        leaked: for each image, in the order of `judged`, whether the model trained on its part.
    """
    point = matched.matches.inspection_figures(thresholds.for_recall)
    return SplitScores(
        **vars(matched.average_precision),
        **matched.matches.precision_recall(thresholds.best_f1),
        operating_point=OperatingPoint(thresholds.target_recall, **point),
        max_detections=matched.cap,
        stored_rule=_rule_scores(matched, judged) if judged else None,
        parts=judged.parts if judged else Parts(),
        without_leaks=_unleaked_scores(matched, judged, leaked) if any(leaked) else None,
        segm=matched.mask_scores(thresholds.best_f1),
    )


def _unleaked_scores(matched: MatchedSplit, judged: JudgedSplit | None, leaked: Sequence[bool]) -> Unleaked:
    kept = [index for index, flag in enumerate(leaked) if not flag]
    ap, ap50, parts = None, None, Parts()
    if labelled := [index for index in kept if index < len(matched.records)]:
        records, found = [matched.records[i] for i in labelled], [matched.found[i] for i in labelled]
        figures = MatchedSplit(records, found, matched.categories, matched.cap).average_precision
        ap, ap50 = figures.AP, figures.AP50
    if judged:
        parts = replace(judged, predictions=[judged.predictions[index] for index in kept]).parts
    return Unleaked(sum(leaked), len(kept), ap, ap50, parts.escape_rate, parts.stopped_rate, parts.auroc)


def keep_boxes(record: ImageRecord, kept: np.ndarray) -> ImageRecord:
    """`record` with only the boxes that the mask `kept` chooses."""
    boxes, classes, crowd = record.boxes[kept], record.classes[kept], record.crowd[kept]
    outlines = record.outlines and list(compress(record.outlines, kept))
    return replace(
        record, boxes=boxes, classes=classes, crowd=crowd, outlines=outlines, stated_areas=record.areas[kept]
    )


def _rule_scores(matched: MatchedSplit, judged: JudgedSplit) -> RuleScores:
    defects = [
        verdict.defects.among(matched.categories) for verdict in judged.verdicts[: len(matched.records)]
    ]
    # Not `matched.records`: the labels that the rule tolerates are crowds in these.
    records = [each.record for each in judged.predictions[: len(defects)]]
    records = [keep_boxes(record, record.classes < len(matched.categories)) for record in records]
    matches = Matches.of(Matcher.of(records, defects), len(matched.categories), len(defects))
    means, totals = matches.precision_recall(0), matches.inspection_figures(0)
    return RuleScores(
        means["precision"], means["recall"], totals["missed_per_image"], totals["false_alarms_per_image"]
    )
