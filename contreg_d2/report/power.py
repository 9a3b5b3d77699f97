"""What a study can detect, and what luck alone would show in it. Both take the measured noise as true."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, stats

from .statistics import ALPHA

POWER = 0.8  # a gain is detectable if this share of studies would say that it helps
MOST_SEEDS = 1000
_DRAWS = 10_000


@dataclass(frozen=True)
class Luck:
    """The best gain in a study whose arms have no effect: its mean, and what one study in 20 exceeds."""

    expected: float
    rare: float


def detectable_gain(error: float, observations: int, comparisons: int) -> float:
    """The smallest true gain that gets the verdict "helps" in POWER of all studies.

    Args:
        error: the standard error of the measured gain.
        observations: the seeds or folds that it rests on.
        comparisons: how many the study makes. The others are taken to have no effect.
    """
    bar = _bar(observations, comparisons)
    return error * optimize.brentq(lambda t: stats.nct.sf(bar, observations - 1, t) - POWER, 0, 2 * bar + 2)


def seeds_needed(gain: float, spread: float, comparisons: int) -> int | None:
    """The fewest seeds that make a true `gain` detectable, or None if that is more than MOST_SEEDS.

    `spread` is the standard deviation of one seed's difference from the baseline.
    """

    def enough(seeds: int) -> bool:
        return stats.nct.sf(_bar(seeds, comparisons), seeds - 1, gain / spread * seeds**0.5) >= POWER

    seeds = bisect_left(range(MOST_SEEDS + 1), True, lo=2, key=enough)
    return seeds if seeds <= MOST_SEEDS else None


def best_by_luck(errors: Sequence[Sequence[float]], observations: int) -> Luck:
    """The largest of a study's gains if no arm has an effect, from a simulation with a fixed seed.

    Args:
        errors: for each baseline, the standard errors of the gains over it. Its arms count as equally noisy.
        observations: the seeds or folds that each gain rests on.
    """
    rng, best, freedom = np.random.default_rng(0), np.full(_DRAWS, -np.inf), 0.0
    for own in errors:
        # Half of a gain's variance is the baseline's, which all its arms share.
        noise = np.sqrt(np.mean(np.square(own)) / 2)
        best_arm = stats.norm.ppf(rng.random(_DRAWS) ** (1 / len(own)))
        best = np.maximum(best, noise * (best_arm - rng.normal(size=_DRAWS)))
        freedom += (observations - 1) * 4 * len(own) / (len(own) + 3)  # Satterthwaite's, for that sharing
    # The noise is itself estimated, which makes large gains less rare, as in a t test.
    studentised = best / np.sqrt(rng.chisquare(freedom, _DRAWS) / freedom)
    return Luck(float(best.mean()), float(np.quantile(studentised, 1 - ALPHA)))


def _bar(observations: int, comparisons: int) -> float:
    """The t statistic that Holm's correction asks of a study's clearest comparison."""
    return stats.t.isf(ALPHA / 2 / comparisons, observations - 1)
