"""Rates for whole parts: the defective images that pass, and the good images that are stopped."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.stats import beta, mannwhitneyu

from contreg_d2.data.records import ImageRecord
from contreg_d2.runtime.acceptance import AcceptanceRule, Observation, Outcome, Verdict
from contreg_d2.runtime.detections import Detections

_CURVE_POINTS = 101


@dataclass(frozen=True, eq=False)
class Prediction:
    """A labelled image, with what a model saw in it."""

    record: ImageRecord
    seen: Observation

    @property
    def found(self) -> Detections:
        """The detections in the page that the labels are of."""
        return self.seen.found

    @property
    def judged(self) -> bool:
        """Whether the image was fit to be judged."""
        return not any(page.fault for page in (self.seen, *self.seen.later_pages))

    @property
    def defective(self) -> bool:
        """Whether the image has any label, be it a crowd region or of a class that the model lacks."""
        return len(self.record.boxes) > 0


@dataclass(frozen=True)
class Tally:
    """A count of the defective or of the good images.

    Attributes:
        distinct: how many parts they show.
        verdicts: how many got each of pass, review, fail and unreadable.
    """

    images: int = 0
    distinct: int = 0
    verdicts: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class ClassTally:
    """The images that hold a class, those of them that pass, and the good images that fail for it."""

    images: int
    escapes: int
    rejects: int


@dataclass(frozen=True)
class CurvePoint:
    """The rates, from 0 to 100, with the rule's threshold moved to `threshold` and no review band.

    The thresholds of single classes move in proportion.
    """

    threshold: float
    escape_rate: float | None
    reject_rate: float | None


@dataclass(frozen=True)
class Parts:
    """What a rule's verdicts come to. Rates run from 0 to 100, and are None without images or a rule.

    Attributes:
        escape_rate: of the defective images that were fit to be judged, the share that pass.
        reject_rate: of the good images that were fit to be judged, the share that fail.
        stopped_rate: of all good images, the share that do not pass, for any cause.
        escape_interval, reject_interval, stopped_interval: their 95 % intervals, from `rate`.
        auroc: the chance that the rule scores a defective image above a good one.
        per_class: by class name.
        curve: from the lowest threshold to the highest.
    """

    escape_rate: float | None = None
    reject_rate: float | None = None
    escape_interval: list[float] | None = None
    reject_interval: list[float] | None = None
    stopped_rate: float | None = None
    stopped_interval: list[float] | None = None
    auroc: float | None = None
    defective: Tally = Tally()
    good: Tally = Tally()
    rule: AcceptanceRule | None = None
    per_class: dict[str, ClassTally] = field(default_factory=dict)
    curve: list[CurvePoint] = field(default_factory=list)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Parts":
        """From its entry in results.json."""
        nested = {
            "defective": Tally(**content["defective"]),
            "good": Tally(**content["good"]),
            "rule": content["rule"] and AcceptanceRule.from_json(content["rule"]),
            "per_class": {name: ClassTally(**own) for name, own in content["per_class"].items()},
            "curve": [CurvePoint(**point) for point in content["curve"]],
        }
        return cls(**{**content, **nested})


def part_rates(
    predictions: Sequence[Prediction],
    verdicts: Sequence[Verdict],
    rule: AcceptanceRule,
    class_names: Sequence[str],
    groups: np.ndarray,
) -> Parts:
    """Count the `verdicts` that `rule` gave, one for each prediction.

    Args:
        class_names: what the records' classes index.
        groups: for each image, a number that it shares with other pictures of the same part.
    """
    defective = np.array([prediction.defective for prediction in predictions], bool)
    holding, escapes, rejects = Counter[str](), Counter[str](), Counter[str]()
    for prediction, verdict in zip(predictions, verdicts, strict=True):
        names = {class_names[label] for label in prediction.record.classes}
        holding.update(names)
        escapes.update(names if verdict.passed else ())
        rejects.update(() if prediction.defective else set(verdict.defects.names))

    judged = np.array([prediction.judged for prediction in predictions], bool)
    outcomes = np.array([verdict.outcome.value for verdict in verdicts], str)

    def tally(chosen: np.ndarray) -> Tally:
        counts = {outcome.value: int((outcomes[chosen] == outcome.value).sum()) for outcome in Outcome}
        return Tally(int(chosen.sum()), len(np.unique(groups[chosen])), counts)

    def share(flags: np.ndarray, among: np.ndarray) -> tuple[float | None, list[float] | None]:
        return rate(int(flags[among].sum()), int(among.sum()), len(np.unique(groups[among])))

    bad, good = defective & judged, ~defective & judged
    escape_rate, escape_interval = share(outcomes == Outcome.PASS.value, bad)
    reject_rate, reject_interval = share(outcomes == Outcome.FAIL.value, good)
    stopped = share(outcomes != Outcome.PASS.value, ~defective)
    scores, failing = (
        np.array([own.score(prediction.seen) for prediction in predictions])
        for own in (rule, replace(rule, review_threshold=None))
    )
    return Parts(
        *(escape_rate, reject_rate, escape_interval, reject_interval, *stopped),
        auroc(scores[bad], scores[good]),
        tally(defective),
        tally(~defective),
        rule,
        {name: ClassTally(holding[name], escapes[name], rejects[name]) for name in class_names},
        _curve(np.sort(failing[bad]), np.sort(failing[good]), rule.threshold),
    )


def part_numbers(records: Sequence[ImageRecord]) -> np.ndarray:
    """For each image, a number from 0 that it shares with the other shots of its part."""
    numbers: dict[object, int] = {}
    return np.array(
        [numbers.setdefault(r.part or index, len(numbers)) for index, r in enumerate(records)], int
    )


def count_defective_parts(records: Sequence[ImageRecord]) -> int:
    """How many parts the images with a label show."""
    return len(set(part_numbers([record for record in records if len(record.boxes)]).tolist()))


def part_scores(predictions: Sequence[Prediction], rule: AcceptanceRule) -> np.ndarray:
    """The score of each defective part: that of its shot which comes nearest to passing."""
    bad = [prediction for prediction in predictions if prediction.defective and prediction.judged]
    numbers = part_numbers([prediction.record for prediction in bad])
    lowest = np.full(numbers.max(initial=-1) + 1, np.inf)
    np.minimum.at(lowest, numbers, [rule.score(prediction.seen) for prediction in bad])
    return lowest


def rate(count: int, total: int, parts: int) -> tuple[float | None, list[float] | None]:
    """A share of images from 0 to 100 with its 95 % interval, or None for both if `total` is 0.

    The interval is Clopper and Pearson's, for a sample as large as the count of `parts` that the images show.
    """
    if not total:
        return None, None
    hits, others = parts * count / total, parts * (total - count) / total
    low = beta.ppf(0.025, hits, others + 1) if hits else 0
    high = beta.ppf(0.975, hits + 1, others) if others else 1
    return 100 * count / total, [100 * float(low), 100 * float(high)]


def auroc(defective: np.ndarray, good: np.ndarray) -> float | None:
    """The area under the ROC curve of these scores, from 0 to 100. A tie counts half."""
    if not (len(defective) and len(good)):
        return None
    return (
        100 * float(mannwhitneyu(defective, good, method="asymptotic").statistic) / len(defective) / len(good)
    )


def _curve(bad: np.ndarray, good: np.ndarray, threshold: float) -> list[CurvePoint]:
    """From the rising scores of the defective and of the good images."""
    # The best trade-offs lie where a defective image only just fails.
    steps = bad if len(bad) else good
    steps = steps[(steps > 0) & np.isfinite(steps)]
    if len(steps) > _CURVE_POINTS:
        steps = np.quantile(steps, np.linspace(0, 1, _CURVE_POINTS) ** 2, method="nearest")
    return [
        CurvePoint(
            step,
            100 * float(np.mean(bad < step)) if len(bad) else None,
            100 * float(np.mean(good >= step)) if len(good) else None,
        )
        for step in np.unique([*steps, threshold]).tolist()
    ]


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
