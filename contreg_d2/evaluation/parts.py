"""Rates for whole parts: the defective images that pass, and the good images that fail."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.stats import binomtest

from contreg_d2.data.records import ImageRecord
from contreg_d2.runtime.acceptance import AcceptanceRule, Outcome, Verdict
from contreg_d2.runtime.detections import Detections

from .near_duplicates import count_distinct

_CURVE_POINTS = 101


@dataclass(frozen=True, eq=False)
class Prediction:
    """A labelled image, with what a model made of it.

    Attributes:
        fault: why the frame check would not let the image be judged, or "".
        signature: from `near_duplicates.signature`, if the image was looked at.
    """

    record: ImageRecord
    found: Detections
    fault: str = ""
    signature: np.ndarray | None = None

    @property
    def defective(self) -> bool:
        """Whether the image has any label, be it a crowd region or of a class that the model lacks."""
        return len(self.record.boxes) > 0


@dataclass(frozen=True)
class Tally:
    """A count of the defective or of the good images.

    Attributes:
        distinct: how many are left if near-identical ones count once.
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
        escape_rate: the share of the defective images that pass.
        reject_rate: the share of the good images that fail.
        escape_interval, reject_interval: their exact binomial (Clopper-Pearson) 95 % intervals.
        per_class: by class name.
        curve: from the lowest threshold to the highest.
    """

    escape_rate: float | None = None
    reject_rate: float | None = None
    escape_interval: list[float] | None = None
    reject_interval: list[float] | None = None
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

    def tally(chosen: np.ndarray) -> Tally:
        indices = np.flatnonzero(chosen).tolist()
        counts = Counter(verdicts[index].outcome for index in indices)
        distinct = count_distinct([predictions[index].signature for index in indices], groups[chosen])
        return Tally(len(indices), distinct, {outcome.value: counts[outcome] for outcome in Outcome})

    bad, good = tally(defective), tally(~defective)
    escape_rate, escape_interval = rate(bad.verdicts[Outcome.PASS], bad.images)
    reject_rate, reject_interval = rate(good.verdicts[Outcome.FAIL], good.images)
    per_class = {name: ClassTally(holding[name], escapes[name], rejects[name]) for name in class_names}
    curve = _curve(predictions, defective, rule)
    return Parts(
        escape_rate, reject_rate, escape_interval, reject_interval, bad, good, rule, per_class, curve
    )


def rate(count: int, total: int) -> tuple[float | None, list[float] | None]:
    """A share from 0 to 100 with its exact 95 % interval, or None for both if `total` is 0."""
    if not total:
        return None, None
    return 100 * count / total, [100 * float(end) for end in binomtest(count, total).proportion_ci()]


def failing_factor(found: Detections, rule: AcceptanceRule) -> float:
    """The largest factor on all of the rule's thresholds at which these detections fail the part, or 0."""
    found = rule.large_enough(found)
    thresholds = np.array([rule.class_thresholds.get(c.name, rule.threshold) for c in found.categories])
    own = thresholds[found.labels]
    return float(np.divide(found.scores, own, out=np.full(len(own), np.inf), where=own > 0).max(initial=0))


def _curve(
    predictions: Sequence[Prediction], defective: np.ndarray, rule: AcceptanceRule
) -> list[CurvePoint]:
    factors = np.array([failing_factor(prediction.found, rule) for prediction in predictions])
    judged = np.array([not prediction.fault for prediction in predictions], bool)
    bad, good = np.sort(factors[judged & defective]), np.sort(factors[judged & ~defective])
    # The best trade-offs lie where a defective image only just fails.
    steps = bad if len(bad) else good
    steps = steps[(steps > 0) & np.isfinite(steps)]
    if len(steps) > _CURVE_POINTS:
        steps = np.quantile(steps, np.linspace(0, 1, _CURVE_POINTS) ** 2, method="nearest")

    def share(count: int, total: int) -> float | None:
        return 100 * count / total if total else None

    return [
        CurvePoint(
            step * rule.threshold,
            share(int(np.searchsorted(bad, step)), int(defective.sum())),
            share(len(good) - int(np.searchsorted(good, step)), int((~defective).sum())),
        )
        for step in np.unique([*steps, 1.0]).tolist()
    ]
