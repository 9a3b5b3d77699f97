"""Choosing an acceptance rule, so that few enough defective parts pass.

It rests on order statistics, which hold whatever the scores' distribution. Rank n defective parts by score,
and put the threshold just below the k-th. Of all defective parts, a share of k / (n + 1) is then expected to
pass, and the share exceeds r with a chance of at most Binomial(n, r).cdf(k - 1).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from detectron2.config import CfgNode
from scipy.stats import binom

from contreg_d2.errors import UserError
from contreg_d2.runtime.acceptance import AcceptanceRule
from contreg_d2.runtime.detections import MIN_SCORE, box_overlaps
from contreg_d2.runtime.limits import Limits

from .joining import by_suspicion, is_alone, normal_suspicions, with_surface_limit
from .parts import Prediction, part_scores
from .precision import Matches, just_below

RISK = 0.05  # the chance that a bound does not hold
AIM = 0.05  # the escape rate of the default rule
LEAST_PARTS = 3
_LEAST_FOUND = 0.25
REMEDIES = "Train for more steps, label more defective parts, or check the labels in suspect_labels.csv."


@dataclass(frozen=True, kw_only=True)
class RuleSettings:
    """How to choose an acceptance rule: the keys under TEST.RULE, in lower case."""

    threshold: float = 0.0
    per_class: bool = False
    class_thresholds: Mapping[str, float] = field(default_factory=dict)
    min_size: float = 0.0
    one_per_place: bool = False
    review_threshold: float = 0.0
    escape_rate: float = 0.0
    review: bool = False
    surface_stops: float = 0.05
    limits: Limits = field(default_factory=Limits)

    @classmethod
    def from_config(cls, cfg: CfgNode, class_names: Sequence[str]) -> "RuleSettings":
        """The settings for a model of these classes."""
        values = {key.lower(): value for key, value in cfg.TEST.RULE.items()}
        by_class = {str(name): value for name, value in values.pop("class_thresholds")}
        if unknown := [name for name in by_class if name not in class_names]:
            raise UserError(
                f"TEST.RULE.CLASS_THRESHOLDS names {unknown[0]}, but the classes are {', '.join(class_names)}"
            )
        file, scale = values.pop("limits"), cfg.INPUT.MM_PER_PIXEL
        limits = Limits.read(file, class_names, scale) if file else Limits(mm_per_pixel=scale)
        if scale and limits.mm_per_pixel != scale:
            raise UserError(f"{file}: its mm_per_pixel differs from INPUT.MM_PER_PIXEL {scale:g}")
        return cls(**values, class_thresholds=by_class, limits=limits)


def choose_rule(
    settings: RuleSettings, best_f1: float, matches: Matches | None, class_names: Sequence[str]
) -> AcceptanceRule:
    """The rule that `settings` describe, before it is fitted to parts.

    Args:
        best_f1: the threshold, unless the settings give one.
        matches: those on validation images, which `settings.per_class` needs. A class without a hit in them
            keeps the common threshold.
    """
    by_class = {}
    if settings.per_class and matches is not None:
        alone = (Matches([own], matches.images) for own in matches.classes)
        by_class = {n: m.best_f1_confidence() for n, m in zip(class_names, alone, strict=True) if m.any_hit}
    return AcceptanceRule(
        settings.threshold or best_f1,
        {**by_class, **settings.class_thresholds},
        settings.min_size,
        settings.one_per_place,
        settings.review_threshold or None,
        limits=settings.limits,
    )


def fit_rule(
    rule: AcceptanceRule,
    settings: RuleSettings,
    predictions: Sequence[Prediction],
    place: str,
    reused_for: str = "",
    folds: Sequence[Sequence[Prediction]] = (),
) -> AcceptanceRule:
    """`rule`, fitted to parts as `settings` ask. The other arguments are as for `calibrate_rule`."""
    rule = with_surface_limit(rule, predictions, settings.surface_stops, place)
    if settings.escape_rate:
        return calibrate_rule(rule, settings, predictions, place, reused_for, folds)
    return rule if settings.review_threshold else with_review_band(rule, predictions, place)


def with_review_band(rule: AcceptanceRule, predictions: Sequence[Prediction], place: str) -> AcceptanceRule:
    """`rule` with the default review band, which aims at an escape rate of `AIM`. It may pass no part.

    Args:
        predictions: on images that the model did not train on.
        place: where those are from, in words.
    """
    plain = _one_threshold(rule)
    scores, alone = part_scores(predictions, plain), is_alone(predictions)
    if len(scores) < LEAST_PARTS and alone:
        return rule
    if len(scores) < LEAST_PARTS:
        return without_pass(
            rule,
            f"an escape rate takes at least {LEAST_PARTS} defective parts that the model did not train on, "
            f"and {place} has {len(scores)}. Label more parts.",
        )
    # Scores that come from anything but the defects would hold the rate only until the light changes.
    on_labels = [_is_on_a_label(each, rule) for each in predictions if each.defective and each.judged]
    if np.mean(on_labels) < _LEAST_FOUND:
        return without_pass(
            rule,
            f"an escape rate would rest on chance: the model's surest detection lies on a label in only "
            f"{sum(on_labels)} of the {len(on_labels)} defective images of {place}. {REMEDIES}",
        )
    limit = aimed_score(scores, AIM)
    if rule.joined and len(scores) < parts_needed(2 * AIM):
        # Unlike a detection's score, a good part's suspicion is far from 0, so the margin reaches down to it.
        usual = min(float(np.median(normal_suspicions(predictions, rule, place))), scores.min())
        limit = usual + (scores.min() - usual) * min(1, (len(scores) - 1) / (1 / AIM - 2))
    if limit <= MIN_SCORE:
        return without_pass(
            rule, f"no threshold gives an escape rate near {100 * AIM:g} %: {_unseen(scores, rule, place)}"
        )
    basis = (
        f"The rule was set on {len(scores)} defective parts of {place}, and aims at an escape rate of "
        f"{100 * AIM:g} % or less."
    )
    if len(scores) < parts_needed(2 * AIM):
        basis += " With so few it errs on the safe side; more parts would let it stop fewer good ones."
    if rule.joined:
        return _stopping_from(rule, _between(limit, predictions, plain), basis, fails=False)
    highest = max([rule.threshold, *rule.class_thresholds.values()])
    return replace(rule, review_threshold=min(_between(limit, predictions, plain), highest), basis=basis)


def without_pass(rule: AcceptanceRule, cause: str) -> AcceptanceRule:
    """`rule`, sending every part that it does not fail to review. `cause` ends a sentence."""
    return replace(rule, review_threshold=0.0, basis=f"No part passes, since {cause}")


def calibrate_rule(
    rule: AcceptanceRule,
    settings: RuleSettings,
    predictions: Sequence[Prediction],
    place: str,
    reused_for: str = "",
    folds: Sequence[Sequence[Prediction]] = (),
) -> AcceptanceRule:
    """`rule`, changed so that its escape rate is at most `settings.escape_rate` with 95 % confidence.

    Its thresholds move by one factor. With `settings.review` they stay, and a review band opens below them.

    Args:
        predictions, place: as for `with_review_band`.
        reused_for: what else these images were used for, if anything, such as "chose the checkpoint".
        folds: the predictions of models that were trained alike, each on parts that it did not see. They
            then set the threshold, and the model's own can only lower it.
    """
    wanted, scored = settings.escape_rate, [p for fold in folds for p in fold] or predictions
    moving = _one_threshold(rule) if settings.review or rule.joined else replace(rule, review_threshold=None)
    scores = part_scores(scored, moving)
    require_parts(len(scores), wanted, place)
    limit = bounding_score(scores, wanted)
    if folds and len(own := part_scores(predictions, moving)):
        limit = min(limit, aimed_score(own, wanted))
    if limit <= MIN_SCORE:
        raise UserError(
            f"no threshold bounds the escape rate at {100 * wanted:g} %: {_unseen(scores, rule, place)}"
        )
    # No factor moves a class's threshold of 0. If those alone stop enough parts, the rule stays as it is.
    limit = _between(limit, predictions, moving) if np.isfinite(limit) else moving.threshold
    if folds:
        basis = (
            f"Cross-validated on {len(scores)} defective parts of {place}, for an escape rate of "
            f"{100 * wanted:g} % or less. That is an estimate and no bound, as the scores are from "
            f"{len(folds)} other models that were trained alike."
        )
    else:
        basis = (
            f"Calibrated on {len(scores)} defective parts of {place}, for an escape rate of at most "
            f"{100 * wanted:g} % with 95 % confidence."
        )
        basis += f" The bound is optimistic, because these images also {reused_for}." * bool(reused_for)
    if rule.joined:
        return _stopping_from(rule, limit, basis, fails=not settings.review)
    if settings.review:
        return replace(rule, review_threshold=limit, basis=basis)
    moved = moving.scaled(limit / moving.threshold)
    return replace(moved, review_threshold=rule.review_threshold, basis=basis)


def parts_needed(escape_rate: float) -> int:
    """The fewest defective parts that can bound an escape rate, given as a share: 59 for 0.05."""
    return math.ceil(math.log(RISK) / math.log1p(-escape_rate) - 1e-9)


def require_parts(count: int, escape_rate: float, place: str) -> None:
    """Refuse a wanted escape rate that the `count` defective parts in `place` cannot bound."""
    if count < parts_needed(escape_rate):
        best = f", which can bound {math.ceil(1000 * _lowest_bound(count)) / 10:g} %" if count else ""
        raise UserError(
            f"bounding the escape rate at {100 * escape_rate:g} % with 95 % confidence takes "
            f"{parts_needed(escape_rate)} defective parts that the model did not train on; {place} has "
            f"{count}{best}. `contreg calibrate --folds 5` can use the training parts too."
        )


def bounding_score(scores: np.ndarray, escape_rate: float) -> float:
    """The highest threshold that, with 95 % confidence, at most `escape_rate` of defective parts fall below.

    `scores` are those of at least `parts_needed(escape_rate)` independent defective parts.
    """
    may_pass = (binom.cdf(np.arange(len(scores)), len(scores), escape_rate) <= RISK + 1e-12).sum() - 1
    if may_pass < 0:
        raise ValueError(f"{len(scores)} scores cannot bound a rate of {escape_rate}")
    return float(np.sort(scores)[may_pass])


def aimed_score(scores: np.ndarray, escape_rate: float) -> float:
    """The highest threshold at which `escape_rate` is expected at most, and twice that is ruled out.

    Where the parts are too few for that, it lies below their lowest score. The share that passes is then
    taken to fall at least in proportion to the threshold.
    """
    count, ruled_out = len(scores), min(2 * escape_rate, 0.5 + escape_rate / 2)
    rank, ranked = escape_rate * (count + 1), np.sort(scores)
    if rank < 1 or count < parts_needed(ruled_out):
        return float(ranked[0] * min(rank, ruled_out / _lowest_bound(count)))
    return min(float(ranked[int(rank) - 1]), bounding_score(scores, ruled_out))


def _stopping_from(rule: AcceptanceRule, limit: float, basis: str, fails: bool) -> AcceptanceRule:
    """A joined rule that stops parts from a suspicion of `limit`, or from its own if that is lower."""
    limit = min(limit, replace(rule, review_threshold=None).passes_below)
    if fails or limit == rule.fail_suspicion:
        return replace(rule, fail_suspicion=limit, review_suspicion=None, basis=basis)
    return replace(rule, review_suspicion=limit, basis=basis)


def _is_on_a_label(prediction: Prediction, rule: AcceptanceRule) -> bool:
    surest = rule.large_enough(prediction.found).boxes[:1]
    if rule.joined:
        surface = rule.counted_surface(prediction.seen)
        surest = np.vstack([surest, surface.regions(heat := surface.heat(), heat.max())[0]])
    return bool(box_overlaps(surest, prediction.record.boxes).any())


def _lowest_bound(count: int) -> float:
    """The escape rate that the lowest score of so many parts bounds."""
    return 1 - RISK ** (1 / count)


def _one_threshold(rule: AcceptanceRule) -> AcceptanceRule:
    """The rule whose `score` a review band judges: the same for all classes."""
    if rule.joined:
        return by_suspicion(rule)
    return AcceptanceRule(1.0, min_size=rule.min_size, limits=rule.limits)


def _between(limit: float, predictions: Sequence[Prediction], rule: AcceptanceRule) -> float:
    if rule.joined:
        return just_below(limit, np.array([rule.score(each.seen) for each in predictions]))
    return just_below(limit, np.concatenate([[], *(rule.scores(each.found) for each in predictions)]))


def _unseen(scores: np.ndarray, rule: AcceptanceRule, place: str) -> str:
    faint = max(1, int((scores <= 10 * MIN_SCORE).sum()))
    size = f" of TEST.RULE.MIN_SIZE {rule.min_size:g} or more" * bool(rule.min_size)
    size += " that counts under TEST.RULE.LIMITS" * bool(rule.limits)
    return (
        f"in {faint} of the {len(scores)} defective parts of {place}, the model detects next to "
        f"nothing{size}. {REMEDIES}"
    )
