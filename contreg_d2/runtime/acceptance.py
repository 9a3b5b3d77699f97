"""The acceptance rule, which turns what was seen in an image into a verdict on the part."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from contreg_d2.errors import UserError

from .detections import Detections, box_overlaps, suppress
from .limits import Limits
from .surface import UNKNOWN, SurfaceMap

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
        surface: what its surface model saw, if it has one and there is no fault.
    """

    found: Detections
    fault: str = ""
    later_pages: tuple["Observation", ...] = ()
    surface: SurfaceMap | None = None


@dataclass(frozen=True)
class Verdict:
    """The judgement of one image.

    Attributes:
        outcome: pass, review, fail or unreadable.
        defects: the detections that fail the part. A place that only a surface model finds is `unknown`.
        doubts: those that send it to review.
        top_score: the best score of any detection that is large enough to count, or 0. Without a detector it
            follows `suspicion`, and is 0.5 where the part is stopped.
        reason: why the image is unreadable, or "".
        page: of a file with several, the one that decided, from 0. All the above are that page's.
        suspicion: the joined score of the detector and the surface model, if the rule uses one.
        heat: then also rows×columns values that cover the image, which are 1 where a place would stop it.
        surface_only: see `regions`.
    """

    outcome: Outcome
    defects: Detections
    doubts: Detections
    top_score: float = 0.0
    reason: str = ""
    page: int = 0
    suspicion: float | None = None
    heat: np.ndarray | None = field(default=None, compare=False, repr=False)
    surface_only: Detections | None = field(default=None, compare=False, repr=False)

    @property
    def passed(self) -> bool:
        """Whether the part may go on: false for review and unreadable too."""
        return self.outcome is Outcome.PASS

    @property
    def regions(self) -> Detections:
        """Those of the defects or doubts that only a surface model found."""
        return self.defects[:0] if self.surface_only is None else self.surface_only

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
        fail_suspicion, review_suspicion: for a model with a surface model, the suspicion from which a part
            fails, and from which it goes to review.
    """

    threshold: float
    class_thresholds: Mapping[str, float] = field(default_factory=dict)
    min_size: float = 0.0
    one_per_place: bool = False
    review_threshold: float | None = None
    basis: str = ""
    limits: Limits = field(default_factory=Limits)
    fail_suspicion: float | None = None
    review_suspicion: float | None = None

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
        for key, value in self._suspicions.items():
            if isinstance(value, bool) or not (isinstance(value, Real) and 0 <= float(value) < np.inf):
                raise UserError(f"{key} must be a number of 0 or more, not {value!r}")
            object.__setattr__(self, key, float(value))

    @property
    def _suspicions(self) -> dict[str, float]:
        keys = ("fail_suspicion", "review_suspicion")
        return {key: value for key in keys if (value := getattr(self, key)) is not None}

    @property
    def joined(self) -> bool:
        """Whether it judges the joined score of a detector and a surface model too."""
        return bool(self._suspicions)

    @property
    def passes_below(self) -> float:
        """The `score` below which a part passes."""
        limit = float(self._pass_limit(self.threshold))
        return min(self._suspicions.values()) if self.joined and limit else limit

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
        moved: dict[str, Any] = {key: value * factor for key, value in self._suspicions.items()}
        moved |= {"class_thresholds": by_class, "review_threshold": review, "basis": ""}
        return replace(self, threshold=min(1.0, self.threshold * factor), **moved)

    def thresholds(self, found: Detections) -> np.ndarray:
        """For each detection, the threshold of its class."""
        by_label = [self.class_thresholds.get(category.name, self.threshold) for category in found.categories]
        return np.array(by_label)[found.labels]

    def large_enough(self, found: Detections, floor: float = 0.0) -> Detections:
        """The detections that reach `min_size` and the `limits`. Below `floor`, the best one is enough."""
        found = found[(found.boxes[:, 2:] - found.boxes[:, :2]).max(1) >= self.min_size]
        return self.limits.counted(found, floor)

    def scores(self, found: Detections) -> np.ndarray:
        """The scores of the detections that count, scaled so that one limit serves for every class."""
        found, limit = self.large_enough(found), self._pass_limit(self.threshold)
        if not limit:
            return found.scores
        with np.errstate(divide="ignore"):
            return found.scores * (limit / self._pass_limit(self.thresholds(found)))

    def score(self, seen: Observation) -> float:
        """How far an image is from passing: the highest of its `scores` or, if `joined`, its suspicion."""
        return max(map(self._score_page, (seen, *seen.later_pages)))

    def _score_page(self, seen: Observation) -> float:
        top = float(self.scores(seen.found).max(initial=0))
        if seen.fault or not self.joined:
            return top
        suspicion = self.counted_surface(seen).suspicion(self.top_score(seen))
        return max(suspicion, self.passes_below * bool(top >= self._pass_limit(self.threshold)))

    def top_score(self, seen: Observation) -> float:
        """The best score of a detection that counts, or 0."""
        return float(self.large_enough(seen.found, np.inf).scores.max(initial=0))

    def counted_surface(self, seen: Observation) -> SurfaceMap:
        """The surface map without ignored zones, and without sure detections that are too small to count."""
        if (surface := seen.surface) is None:
            raise UserError("the rule needs a surface model, and this model has none")
        if self.limits.zones:
            corners = surface.corners()
            ignored = self.limits.ignores(corners.reshape(-1, 2)).reshape(corners.shape[:2])
            surface = surface.without(
                ignored[1:, 1:] & ignored[:-1, 1:] & ignored[1:, :-1] & ignored[:-1, :-1]
            )
        if self.min_size or self.limits.in_mm:
            sure = seen.found[seen.found.scores >= self.thresholds(seen.found)]
            counted = (sure.boxes[:, None] == self.large_enough(sure).boxes).all(2).any(1)
            surface = surface.without_boxes(sure.boxes[~counted])
        return surface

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
        verdict = Verdict(outcome, defects, doubts, float(found.scores.max(initial=0)), page=page)
        return self._with_surface(verdict, found, self.counted_surface(seen)) if self.joined else verdict

    def _with_surface(self, verdict: Verdict, found: Detections, surface: SurfaceMap) -> Verdict:
        """The detector's `verdict` on the detections `found`, which the surface model can only make worse."""
        suspicion, limit = surface.suspicion(verdict.top_score), max(min(self._suspicions.values()), 1e-9)
        heat = surface.heat() / limit
        top_score = suspicion / (suspicion + limit) if surface.alone else verdict.top_score
        verdict = replace(verdict, top_score=top_score, suspicion=suspicion, heat=heat)
        if suspicion < min(self._suspicions.values()):
            return verdict
        reported = np.vstack([verdict.defects.boxes, verdict.doubts.boxes])
        # A weak detection is named if it bears a fair share of the suspicion.
        named = not len(reported) and 3 * surface.detector_evidence(verdict.top_score) >= suspicion
        places = found[np.argsort(-found.scores, kind="stable")[: int(named)]]
        reported = np.vstack([reported, places.boxes])
        boxes, peaks = surface.regions(heat, 1 if len(reported) else min(1, heat.max()))
        new = ~box_overlaps(boxes, reported).any(1)
        regions = found.regions(UNKNOWN, boxes[new], peaks[new] / (peaks[new] + 1))
        verdict, places = replace(verdict, surface_only=regions), places + regions
        if self.fail_suspicion is not None and suspicion >= self.fail_suspicion:
            return replace(verdict, outcome=Outcome.FAIL, defects=verdict.defects + places)
        outcome = Outcome.REVIEW if verdict.passed else verdict.outcome
        return replace(verdict, outcome=outcome, doubts=verdict.doubts + places)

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
