"""The acceptance rule, which turns an image's detections into a verdict on the part."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from numbers import Real
from typing import Any

import numpy as np

from contreg_d2.errors import UserError

from .detections import Detections
from .selection import suppress

_SAME_PLACE_IOU = 0.5


class Outcome(StrEnum):
    """What happens to a part. Each value equals its name in verdicts.csv."""

    PASS = "pass"
    REVIEW = "review"
    FAIL = "fail"
    UNREADABLE = "unreadable"


@dataclass(frozen=True)
class Verdict:
    """The judgement of one image.

    Attributes:
        outcome: pass, review, fail or unreadable.
        defects: the detections that fail the part.
        doubts: the detections in the review band.
        top_score: the best score of any detection that is large enough to count, or 0.
        reason: why the image is unreadable, or "".
    """

    outcome: Outcome
    defects: Detections
    doubts: Detections
    top_score: float = 0.0
    reason: str = ""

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
        basis: a sentence for people on how the rule was chosen.
    """

    threshold: float
    class_thresholds: Mapping[str, float] = field(default_factory=dict)
    min_size: float = 0.0
    one_per_place: bool = False
    review_threshold: float | None = None
    basis: str = ""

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
    def lowest_threshold(self) -> float:
        """The score below which no detection has a say."""
        review = 1.0 if self.review_threshold is None else self.review_threshold
        return min(self.threshold, review, *self.class_thresholds.values())

    def thresholds(self, found: Detections) -> np.ndarray:
        """For each detection, the threshold of its class."""
        by_label = [self.class_thresholds.get(category.name, self.threshold) for category in found.categories]
        return np.array(by_label)[found.labels]

    def large_enough(self, found: Detections) -> Detections:
        """The detections that reach `min_size`, whatever their scores."""
        return found[(found.boxes[:, 2:] - found.boxes[:, :2]).max(1) >= self.min_size]

    def judge(self, found: Detections, fault: str = "") -> Verdict:
        """The verdict on an image with these detections. With a `fault` of the frame, it is unreadable."""
        if fault:
            return Verdict(Outcome.UNREADABLE, found[:0], found[:0], reason=fault)
        found = self.large_enough(found)
        failing = found.scores >= self.thresholds(found)
        review = np.inf if self.review_threshold is None else self.review_threshold
        # Defects first, so that a doubt in the same place never takes the place of one.
        ranked = np.concatenate(
            [np.flatnonzero(failing), np.flatnonzero(~failing & (found.scores >= review))]
        )
        if self.one_per_place:
            ranked = ranked[suppress(found.boxes[ranked], np.zeros(len(ranked)), _SAME_PLACE_IOU)[0]]
        defects, doubts = found[ranked[failing[ranked]]], found[ranked[~failing[ranked]]]
        outcome = Outcome.FAIL if defects else Outcome.REVIEW if doubts else Outcome.PASS
        return Verdict(outcome, defects, doubts, float(found.scores.max(initial=0)))

    def to_json(self) -> dict[str, Any]:
        """The rule in plain values, as checkpoints and ONNX files store it."""
        return asdict(self)

    @classmethod
    def from_json(cls, content: Any) -> "AcceptanceRule":
        """The rule that `to_json` gave."""
        try:
            return cls(**content)
        except (TypeError, AttributeError) as error:
            raise UserError(f"not an acceptance rule: {error}") from error


def _score(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise UserError(f"a threshold must be a number from 0 to 1, not {value!r}")
    return float(value)
