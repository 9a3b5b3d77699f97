"""Choosing an acceptance rule, and calibrating it so that few enough defective parts pass.

The bound is an order statistic. Of n defective parts, let the k with the lowest scores pass. The share of all
defective parts that score below the next one exceeds r with a chance of at most Binomial(n, r).cdf(k),
whatever the scores' distribution. So k is the largest count that keeps this chance at 5 % or less.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from detectron2.config import CfgNode
from scipy.stats import binom

from contreg_d2.errors import UserError
from contreg_d2.runtime.acceptance import AcceptanceRule

from .near_duplicates import NEARLY_ALL, count_distinct
from .operating_point import Matches
from .parts import Prediction, failing_factor

RISK = 0.05  # the chance that a bound does not hold
_MARGIN = 1 - 1e-9  # keeps rounding from lifting a threshold above the score that set it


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

    @classmethod
    def from_config(cls, cfg: CfgNode, class_names: Sequence[str]) -> "RuleSettings":
        """The settings for a model of these classes."""
        values = {key.lower(): value for key, value in cfg.TEST.RULE.items()}
        by_class = {str(name): value for name, value in values.pop("class_thresholds")}
        if unknown := [name for name in by_class if name not in class_names]:
            raise UserError(
                f"TEST.RULE.CLASS_THRESHOLDS names {unknown[0]}, but the classes are {', '.join(class_names)}"
            )
        return cls(**values, class_thresholds=by_class)


def choose_rule(
    settings: RuleSettings, best_f1: float, matches: Matches | None, class_names: Sequence[str]
) -> AcceptanceRule:
    """The rule that `settings` describe, before any calibration.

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
    )


def images_needed(escape_rate: float) -> int:
    """The fewest defective parts that can bound an escape rate, given as a share: 59 for 0.05."""
    return math.ceil(math.log(RISK) / math.log1p(-escape_rate) - 1e-9)


def require_images(count: int, escape_rate: float, place: str) -> None:
    """Refuse a wanted escape rate that the `count` defective parts in `place` cannot bound."""
    if count < images_needed(escape_rate):
        best = f", which can bound {math.ceil(1000 * (1 - RISK ** (1 / count))) / 10:g} %" if count else ""
        raise UserError(
            f"bounding the escape rate at {100 * escape_rate:g} % with 95 % confidence takes "
            f"{images_needed(escape_rate)} defective images, each of another part; {place} has {count}{best}"
        )


def bounding_score(scores: np.ndarray, escape_rate: float) -> float:
    """The highest threshold that, with 95 % confidence, at most `escape_rate` of defective parts fall below.

    `scores` are those of at least `images_needed(escape_rate)` independent defective parts.
    """
    may_pass = (binom.cdf(np.arange(len(scores)), len(scores), escape_rate) <= RISK + 1e-12).sum() - 1
    if may_pass < 0:
        raise ValueError(f"{len(scores)} scores cannot bound a rate of {escape_rate}")
    return float(np.sort(scores)[may_pass])


def calibrate_rule(
    rule: AcceptanceRule,
    settings: RuleSettings,
    predictions: Sequence[Prediction],
    groups: np.ndarray,
    place: str,
    reused_for: str = "",
) -> AcceptanceRule:
    """`rule`, changed so that its escape rate is at most `settings.escape_rate` with 95 % confidence.

    Its thresholds move by one factor. With `settings.review` they stay, and a review band opens below them.
    The frame check is left out of this, since it can only stop more parts.

    Args:
        groups: for each image, a number that it shares with other pictures of the same part. A part counts
            once, by the picture that comes nearest to passing.
        place: where the images are from, in words.
        reused_for: what else these images were used for, if anything, such as "chose the checkpoint".
    """
    unit = replace(rule, threshold=1.0, class_thresholds={}) if settings.review else rule
    lowest: dict[int, float] = {}
    for prediction, group in zip(predictions, groups.tolist(), strict=True):
        if prediction.defective:
            lowest[group] = min(lowest.get(group, np.inf), failing_factor(prediction.found, unit))
    require_images(len(lowest), settings.escape_rate, place)
    factors, wanted = np.array([*lowest.values()]), f"{100 * settings.escape_rate:g} %"
    factor = bounding_score(factors, settings.escape_rate) * _MARGIN
    if not factor:
        raise UserError(
            f"no threshold bounds the escape rate at {wanted}: in {(factors == 0).sum()} of the "
            f"{len(factors)} defective parts of {place}, the model detects nothing that the rule counts"
        )
    basis = (
        f"Calibrated on {len(factors)} defective parts of {place}, for an escape rate of at most {wanted} "
        "with 95 % confidence."
    )
    if reused_for:
        basis += f" The bound is optimistic, because these images also {reused_for}."
    defective = np.flatnonzero([prediction.defective for prediction in predictions]).tolist()
    distinct = count_distinct([predictions[index].signature for index in defective], groups[defective])
    if distinct < NEARLY_ALL * len(factors):
        basis += (
            f" Near-identical images make it optimistic: they seem to show about {distinct} parts. "
            "DATASETS.GROUP_PATTERN can count each part once."
        )
    if settings.review:
        return replace(rule, review_threshold=factor, basis=basis)

    def moved(threshold: float) -> float:
        return min(1.0, threshold * factor) if threshold else 0.0

    by_class = {name: moved(threshold) for name, threshold in rule.class_thresholds.items()}
    return replace(rule, threshold=moved(rule.threshold), class_thresholds=by_class, basis=basis)
