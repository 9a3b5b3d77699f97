"""What held-out good parts tell a surface model: how its scores join the detector's, and where to stop."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from contreg_d2.errors import UserError
from contreg_d2.runtime.acceptance import AcceptanceRule, Observation
from contreg_d2.runtime.detections import box_overlaps
from contreg_d2.runtime.surface import DETECTOR, Tails

from .parts import Prediction

_ENOUGH_GOOD = 8  # images; with fewer, what lies outside the labels of the others counts too
_MARGIN = 1.001  # so that rounding does not stop the good part that set the limit


class NoNormalSurface(UserError):
    """Some images show nothing that is known to be normal."""

    def __init__(self, place: str) -> None:
        super().__init__(f"{place} has no good image, and no surface outside its labels")


def is_alone(predictions: Sequence[Prediction]) -> bool:
    """Whether they are from a surface model without a detector."""
    return any(each.seen.surface and each.seen.surface.alone for each in predictions)


def by_suspicion(rule: AcceptanceRule) -> AcceptanceRule:
    """The rule whose `score` is the suspicion alone."""
    return replace(rule, fail_suspicion=None, review_suspicion=0.0)


def measure_tails(predictions: Sequence[Prediction], rule: AcceptanceRule, place: str, alone: bool) -> Tails:
    """From images of `place` that the model did not train on. With `alone`, the detector gets none."""
    levels = [
        rule.counted_surface(seen).levels(rule.top_score(seen)) for seen in _normal(predictions, rule, place)
    ]
    names = [name for name in levels[0] if not (alone and name == DETECTOR)]
    tails = {name: np.percentile([own[name] for own in levels], (50, 90)).tolist() for name in names}
    if DETECTOR in tails:  # a good detector gives nearly every good part the lowest score that it reports
        tails[DETECTOR][1] = max(tails[DETECTOR][1], tails[DETECTOR][0] + 1)
    return tails


def with_surface_limit(
    rule: AcceptanceRule, predictions: Sequence[Prediction], stops: float, place: str
) -> AcceptanceRule:
    """`rule`, stopping the most suspicious share `stops` of good parts. Without a surface model, as it is.

    Known defects alone may ask for no more than the detector gives, and new kinds would then pass.
    """
    if not any(each.seen.surface for each in predictions):
        return rule
    scores = normal_suspicions(predictions, rule, place)
    rank = min(math.ceil((1 - stops) * (len(scores) + 1)), len(scores))
    basis = (
        f"The limit on suspicion was set on {len(scores)} images of normal surface in {place}, and should "
        f"stop about {100 * (1 - rank / (len(scores) + 1)):.0f} % of good parts. "
        "It is not known how many defective parts pass."
    )
    limit = float(scores[rank - 1]) * _MARGIN
    if is_alone(predictions):
        return replace(rule, fail_suspicion=limit, review_suspicion=None, basis=basis)
    return replace(rule, fail_suspicion=None, review_suspicion=limit, basis=basis)


def normal_suspicions(predictions: Sequence[Prediction], rule: AcceptanceRule, place: str) -> np.ndarray:
    """Those of the normal surface in the images of `place`, in rising order."""
    return np.sort([by_suspicion(rule).score(seen) for seen in _normal(predictions, rule, place)])


def _normal(predictions: Sequence[Prediction], rule: AcceptanceRule, place: str) -> list[Observation]:
    """What was seen in good images and, if those are few, outside the labels of the others."""
    judged = [each for each in predictions if each.judged]
    normal = [each.seen for each in judged if not each.defective]
    for each in (each for each in judged if each.defective) if len(normal) < _ENOUGH_GOOD else ():
        assert each.seen.surface is not None
        found = each.found[~box_overlaps(each.found.boxes, each.record.boxes).any(1)]
        normal.append(Observation(found, surface=each.seen.surface.without_boxes(each.record.boxes)))
    normal = [seen for seen in normal if np.isfinite([*rule.counted_surface(seen).levels(0).values()]).all()]
    if not normal:
        raise NoNormalSurface(place)
    return normal
