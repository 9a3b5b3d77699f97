"""Rates for whole parts: the defective images that pass, and the good images that are stopped."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from scipy.special import betaincinv

from contreg_d2.data.records import ImageRecord
from contreg_d2.runtime.acceptance import AcceptanceRule, Observation, Outcome, Verdict
from contreg_d2.runtime.detections import Detections
from contreg_d2.runtime.limits import Limits

from .matching import tolerated_labels

_CURVE_POINTS = 101


@dataclass(frozen=True, eq=False)
class Prediction:
    """A labelled image, with what a model saw in it. `tolerated` flags the labels within specification."""

    record: ImageRecord
    seen: Observation
    tolerated: np.ndarray | None = None

    def under(self, limits: Limits) -> "Prediction":
        """With the labels that `limits` tolerate as crowds, which are neither misses nor false alarms."""
        if not limits:
            return self
        tolerated = tolerated_labels(self.record, self.found.categories, limits)
        return Prediction(replace(self.record, crowd=self.record.crowd | tolerated), self.seen, tolerated)

    @property
    def classes(self) -> np.ndarray:
        """Those of the labels that are not tolerated."""
        return self.record.classes if self.tolerated is None else self.record.classes[~self.tolerated]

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
        """Whether the image has any label that counts, be it a crowd or of a class that the model lacks."""
        return len(self.classes) > 0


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

    The thresholds of single classes move in proportion. Of a joined rule, it is the suspicion that moves.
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


@dataclass(frozen=True, eq=False)
class JudgedSplit:
    """A split's N images, with its good parts last, under an acceptance rule.

    Attributes:
        class_names: what the records' classes index: the model's, then any that only the data has.
    """

    predictions: Sequence[Prediction]
    rule: AcceptanceRule
    class_names: Sequence[str]

    @cached_property
    def verdicts(self) -> list[Verdict]:
        """For each image, the verdict that `predict` gives."""
        return [self.rule.judge(prediction.seen) for prediction in self.predictions]

    @cached_property
    def errors(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each rate, N flags for the images that it covers, and N for the verdicts that it counts."""
        defective = np.array([prediction.defective for prediction in self.predictions], bool)
        judged = np.array([prediction.judged for prediction in self.predictions], bool)
        outcomes = np.array([verdict.outcome.value for verdict in self.verdicts], str)
        return {
            "escape_rate": (defective & judged, outcomes == Outcome.PASS.value),
            "stopped_rate": (~defective, outcomes != Outcome.PASS.value),
            "reject_rate": (~defective & judged, outcomes == Outcome.FAIL.value),
        }

    def count_parts(self, chosen: np.ndarray) -> int:
        """How many parts the images show that N flags choose."""
        return _count_parts(prediction.record for prediction in compress(self.predictions, chosen))

    @cached_property
    def parts(self) -> Parts:
        """The rates of its verdicts."""
        holding, escapes, rejects = Counter[str](), Counter[str](), Counter[str]()
        for prediction, verdict in zip(self.predictions, self.verdicts, strict=True):
            names = {self.class_names[label] for label in prediction.classes}
            holding.update(names)
            escapes.update(names if verdict.passed else ())
            rejects.update(() if prediction.defective else set(verdict.defects.names))
        rates: dict[str, Any] = {}
        for name, (covered, wrong) in self.errors.items():
            figures = rate(int(wrong[covered].sum()), int(covered.sum()), self.count_parts(covered))
            rates[name], rates[name.replace("rate", "interval")] = figures
        (bad, _), (all_good, _), (good, _) = self.errors.values()
        scores, failing = (
            np.array([rule.score(prediction.seen) for prediction in self.predictions])
            for rule in (self.rule, replace(self.rule, review_threshold=None))
        )
        moved = self.rule.passes_below if self.rule.joined else self.rule.threshold
        return Parts(
            **rates,
            auroc=auroc(scores[bad], scores[good]),
            defective=self._tally(~all_good),
            good=self._tally(all_good),
            rule=self.rule,
            per_class={n: ClassTally(holding[n], escapes[n], rejects[n]) for n in self.class_names},
            curve=_curve(np.sort(failing[bad]), np.sort(failing[good]), moved),
        )

    def _tally(self, chosen: np.ndarray) -> Tally:
        counts = Counter(verdict.outcome for verdict in compress(self.verdicts, chosen))
        return Tally(counts.total(), self.count_parts(chosen), {o.value: counts[o] for o in Outcome})


def part_numbers(parts: Iterable[str]) -> np.ndarray:
    """From each image's `ImageRecord.part`, a number from 0 that it shares with its part's other shots."""
    numbers: dict[object, int] = {}
    return np.array(
        [numbers.setdefault(part or index, len(numbers)) for index, part in enumerate(parts)], int
    )


def count_defective_parts(records: Iterable[ImageRecord]) -> int:
    """How many parts the images with a label show."""
    return _count_parts(record for record in records if len(record.boxes))


def _count_parts(records: Iterable[ImageRecord]) -> int:
    return int(part_numbers(record.part for record in records).max(initial=-1)) + 1


def part_scores(predictions: Sequence[Prediction], rule: AcceptanceRule) -> np.ndarray:
    """The score of each defective part: that of its shot which comes nearest to passing."""
    bad = [prediction for prediction in predictions if prediction.defective and prediction.judged]
    numbers = part_numbers(prediction.record.part for prediction in bad)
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
    low = betaincinv(hits, others + 1, 0.025) if hits else 0
    high = betaincinv(hits + 1, others, 0.975) if others else 1
    return 100 * count / total, [100 * float(low), 100 * float(high)]


def auroc(defective: np.ndarray, good: np.ndarray) -> float | None:
    """The area under the ROC curve of these scores, from 0 to 100. A tie counts half."""
    if not (len(defective) and len(good)):
        return None
    below = np.sort(good).searchsorted(defective, "left"), np.sort(good).searchsorted(defective, "right")
    return 100 * float(np.mean(below)) / len(good)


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
