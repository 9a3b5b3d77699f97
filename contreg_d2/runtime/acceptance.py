"""The acceptance rule, which turns what was seen in an image into a verdict on the part."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from contreg_d2.errors import UserError

from .detections import Detections, suppress
from .limits import Limits

_SAME_PLACE_IOU = 0.5
_CLAIM = "escape rate"  # every basis that claims one names it


class Outcome(StrEnum):
    """What happens to a part. Each value equals its name in verdicts.csv."""

    PASS = "pass"
    REVIEW = "review"
    FAIL = "fail"
    UNREADABLE = "unreadable"


_WORST_FIRST = (Outcome.FAIL, Outcome.UNREADABLE, Outcome.REVIEW, Outcome.PASS)


@dataclass(frozen=True)
class Observation:
    """What a model saw in one image, before any rule is applied.

    Attributes:
        found: its detections, weak ones too. There are none if it has a fault.
        fault: why it cannot be judged, or "".
        later_pages: the other images of a file that holds several.
    """

    found: Detections
    fault: str = ""
    later_pages: tuple["Observation", ...] = ()


@dataclass(frozen=True)
class Verdict:
    """The judgement of one image.

    Attributes:
        outcome: pass, review, fail or unreadable.
        defects: the detections that fail the part.
        doubts: the detections in the review band.
        top_score: the best score of any detection that is large enough to count, or 0.
        reason: why the image is unreadable, or "".
        page: of a file with several, the one that decided, from 0. All the above are that page's.
    """

    outcome: Outcome
    defects: Detections
    doubts: Detections
    top_score: float = 0.0
    reason: str = ""
    page: int = 0

    @property
    def passed(self) -> bool:
        """Whether the part may go on: false for review and unreadable too."""
        return self.outcome is Outcome.PASS

    def __bool__(self) -> bool:
        raise TypeError("a verdict is neither true nor false: use its `passed` or `outcome`")


@dataclass(frozen=True)
class AcceptanceRule:
    """Which detections fail a part. `AcceptanceRule(t)` fails it for any detection that scores `t` or more.

    Attributes:
        threshold: the score, from 0 to 1, at which a detection is a defect.
        class_thresholds: by class name, thresholds that take the place of `threshold`.
        min_size: a detection whose longer side has fewer of the image's pixels is ignored.
        one_per_place: of detections that overlap by more than an IoU of 0.5, whatever their classes, only
            the best is reported. This changes the count of defects, never the outcome.
        review_threshold: a detection from this score up to its class's threshold sends the part to review.
            With 0 no part passes, not even one without a detection.
        basis: how the rule was chosen, in words for people, and any escape rate that it claims.
        limits: the sizes in millimetres and the zones in which a defect counts.
    """

    threshold: float
    class_thresholds: Mapping[str, float] = field(default_factory=dict)
    min_size: float = 0.0
    one_per_place: bool = False
    review_threshold: float | None = None
    basis: str = ""
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        # Plain floats: a NumPy scalar would make a checkpoint unloadable.
        by_class = {name: _score(value) for name, value in self.class_thresholds.items()}
        object.__setattr__(self, "class_thresholds", by_class)
        object.__setattr__(self, "threshold", _score(self.threshold))
        if self.review_threshold is not None:
            object.__setattr__(self, "review_threshold", _score(self.review_threshold))
        if not (isinstance(self.min_size, Real) and 0 <= self.min_size < np.inf):
            raise UserError(f"the least size must be a number of pixels, not {self.min_size!r}")
        object.__setattr__(self, "min_size", float(self.min_size))
        if not isinstance(self.one_per_place, bool):
            raise UserError(f"one_per_place must be true or false, not {self.one_per_place!r}")

    @property
    def passes_below(self) -> float:
        """The `score` below which a part passes."""
        return float(self._pass_limit(self.threshold))

    @property
    def ignores_some(self) -> bool:
        """Whether a detection may not count, for its size or its place."""
        return bool(self.min_size or self.limits)

    @property
    def kept_from(self) -> float:
        """The score from which the cap on detections must drop none, or a defect could go unreported."""
        failing = min([self.threshold, *self.class_thresholds.values()])
        # Only detections that do not count can crowd the best doubt out.
        return float(self._pass_limit(failing)) if self.ignores_some else failing

    @property
    def claims(self) -> bool:
        """Whether `basis` says what share of defective parts pass."""
        return _CLAIM in self.basis.lower()

    def without_claim(self, cause: str) -> "AcceptanceRule":
        """The same rule, claiming no escape rate. `cause` is a clause such as "it was changed"."""
        basis = f"It is not known how many defective parts this rule passes, since {cause}."
        return replace(self, basis=basis) if self.claims else self

    def decides_like(self, other: "AcceptanceRule") -> bool:
        """Whether both rules give every image the same outcome."""
        alike = replace(self, basis=other.basis, one_per_place=other.one_per_place, limits=other.limits)
        return alike == other and self.limits.decide_like(other.limits)

    def scaled(self, factor: float) -> "AcceptanceRule":
        """The rule with all its thresholds multiplied by `factor`, up to 1."""
        by_class = {name: min(1.0, value * factor) for name, value in self.class_thresholds.items()}
        review = self.review_threshold and min(1.0, self.review_threshold * factor)
        moved = AcceptanceRule(min(1.0, self.threshold * factor), by_class, review_threshold=review)
        return replace(moved, min_size=self.min_size, one_per_place=self.one_per_place, limits=self.limits)

    def thresholds(self, found: Detections) -> np.ndarray:
        """For each detection, the threshold of its class."""
        by_label = [self.class_thresholds.get(category.name, self.threshold) for category in found.categories]
        return np.array(by_label)[found.labels]

    def large_enough(self, found: Detections, floor: float = 0.0) -> Detections:
        """The detections that reach `min_size` and the `limits`. Below `floor`, the best one is enough."""
        found = found[(found.boxes[:, 2:] - found.boxes[:, :2]).max(1) >= self.min_size]
        return self.limits.counted(found, floor)

    def scores(self, found: Detections) -> np.ndarray:
        """The scores of the detections that count, scaled so that `passes_below` serves for every class."""
        found = self.large_enough(found)
        if not self.passes_below:
            return found.scores
        with np.errstate(divide="ignore"):
            return found.scores * (self.passes_below / self._pass_limit(self.thresholds(found)))

    def score(self, seen: Observation) -> float:
        """How far an image is from passing: the highest of its `scores`, or 0."""
        return max(float(self.scores(page.found).max(initial=0)) for page in (seen, *seen.later_pages))

    def judge(self, seen: Observation) -> Verdict:
        """The verdict on an image. That on a file of several pages is the worst of theirs."""
        verdicts = (self._judge_page(own, page) for page, own in enumerate((seen, *seen.later_pages)))
        return min(verdicts, key=lambda verdict: _WORST_FIRST.index(verdict.outcome))

    def _judge_page(self, seen: Observation, page: int) -> Verdict:
        if fault := seen.fault or self.limits.misfit(*seen.found.image_size):
            return Verdict(Outcome.UNREADABLE, seen.found[:0], seen.found[:0], reason=fault, page=page)
        found = self.large_enough(seen.found, self.kept_from)
        failing = found.scores >= self.thresholds(found)
        doubted = ~failing & (found.scores >= (self.review_threshold or np.inf))
        # Defects first, so that a doubt in the same place never takes the place of one.
        ranked = np.concatenate([np.flatnonzero(failing), np.flatnonzero(doubted)])
        if self.one_per_place:
            ranked = ranked[suppress(found.boxes[ranked], np.zeros(len(ranked)), _SAME_PLACE_IOU)[0]]
        defects, doubts = found[ranked[failing[ranked]]], found[ranked[~failing[ranked]]]
        unsure = doubts or self.review_threshold == 0
        outcome = Outcome.FAIL if defects else Outcome.REVIEW if unsure else Outcome.PASS
        return Verdict(outcome, defects, doubts, float(found.scores.max(initial=0)), page=page)

    def _pass_limit(self, failing: Any) -> Any:
        return failing if self.review_threshold is None else np.minimum(failing, self.review_threshold)

    def to_json(self) -> dict[str, Any]:
        """The rule in plain values, as checkpoints and ONNX files store it."""
        return asdict(self)

    @classmethod
    def from_json(cls, content: Any, folder: Path | None = None) -> "AcceptanceRule":
        """The rule that `to_json` gave. Its zones may name mask images in `folder`."""
        try:
            return cls(**{**content, "limits": Limits.from_json(content.get("limits", {}), folder)})
        except (TypeError, AttributeError) as error:
            raise UserError(f"not an acceptance rule: {error}") from error


def _score(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise UserError(f"a threshold must be a number from 0 to 1, not {value!r}")
    return float(value)
