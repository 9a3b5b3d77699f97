"""Scoring one split: its boxes against the detections, and its parts against the verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from contreg_d2.data.records import Category, ImageRecord
from contreg_d2.runtime.acceptance import AcceptanceRule, Verdict
from contreg_d2.runtime.detections import Detections

from .average_precision import AveragePrecision, average_precision, detection_cap, within_cap
from .matching import Matcher
from .operating_point import Matches
from .parts import Parts, Prediction, part_numbers, part_rates
from .results import OperatingPoint, RuleScores, SplitScores, Unleaked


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


@dataclass(frozen=True, eq=False)
class JudgedSplit:
    """A split's images, with its good parts after them, under an acceptance rule.

    Attributes:
        class_names: the model's classes, then any that only the data has.
    """

    predictions: Sequence[Prediction]
    rule: AcceptanceRule
    class_names: Sequence[str]

    @cached_property
    def groups(self) -> np.ndarray:
        """For each image, a number that it shares with the other shots of its part."""
        return part_numbers([prediction.record for prediction in self.predictions])

    @cached_property
    def verdicts(self) -> list[Verdict]:
        """For each image, the verdict that `predict` gives."""
        return [self.rule.judge(prediction.seen) for prediction in self.predictions]

    @cached_property
    def parts(self) -> Parts:
        """The rates of its verdicts."""
        return part_rates(self.predictions, self.verdicts, self.rule, self.class_names, self.groups)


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


def split_scores(matched: MatchedSplit, judged: JudgedSplit | None, thresholds: Thresholds) -> SplitScores:
    """A split's entry in results.json. `judged` is None for a model without a rule."""
    balanced = matched.matches.precision_recall(thresholds.best_f1)
    point = matched.matches.inspection_figures(thresholds.for_recall)
    return SplitScores(
        **vars(matched.average_precision),
        precision=balanced["precision"],
        recall=balanced["recall"],
        confidence=thresholds.best_f1,
        operating_point=OperatingPoint(thresholds.target_recall, **point),
        max_detections=matched.cap,
        stored_rule=_rule_scores(matched, judged) if judged else None,
        parts=judged.parts if judged else Parts(),
    )


def unleaked_scores(matched: MatchedSplit, judged: JudgedSplit | None, leaked: np.ndarray) -> Unleaked | None:
    """The scores without the images that `leaked` flags, in the order of `judged`. None if it flags none."""
    if not leaked.any():
        return None
    kept = np.flatnonzero(~leaked).tolist()
    ap, ap50, parts = None, None, Parts()
    if labelled := [index for index in kept if index < len(matched.records)]:
        records, found = [matched.records[i] for i in labelled], [matched.found[i] for i in labelled]
        figures = MatchedSplit(records, found, matched.categories, matched.cap).average_precision
        ap, ap50 = figures.AP, figures.AP50
    if judged:
        parts = replace(judged, predictions=[judged.predictions[index] for index in kept]).parts
    return Unleaked(
        int(leaked.sum()), len(kept), ap, ap50, parts.escape_rate, parts.stopped_rate, parts.auroc
    )


def keep_boxes(record: ImageRecord, kept: np.ndarray) -> ImageRecord:
    """`record` with only the boxes that the mask `kept` chooses, and without outlines."""
    boxes, classes, crowd = record.boxes[kept], record.classes[kept], record.crowd[kept]
    return replace(record, boxes=boxes, classes=classes, crowd=crowd, outlines=None)


def _rule_scores(matched: MatchedSplit, judged: JudgedSplit) -> RuleScores:
    defects = [verdict.defects for verdict in judged.verdicts[: len(matched.records)]]
    matches = Matches.of(Matcher.of(matched.records, defects), len(matched.categories), len(defects))
    means, totals = matches.precision_recall(0), matches.inspection_figures(0)
    return RuleScores(
        means["precision"], means["recall"], totals["missed_per_image"], totals["false_alarms_per_image"]
    )
