"""From paired differences between runs to a verdict, and what a study can detect or luck would show in it."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, stats

ALPHA = 0.05
HELPS, HURTS, CANNOT_TELL, NO_VERDICT = "helps", "hurts", "cannot tell", "no verdict"

Interval = tuple[float, float]
POWER = 0.8  # a gain is detectable if this share of studies would say that it helps
MOST_SEEDS = 1000
_DRAWS = 10_000


@dataclass(frozen=True)
class Estimate:
    """The mean of a comparison's differences: its interval, p after Holm, verdict and standard error."""

    mean: float | None = None
    interval: Interval | None = None  # 95 %, for this comparison alone
    adjusted_p: float | None = None
    verdict: str = NO_VERDICT
    error: float | None = None


def mean_and_spread(values: Sequence[float]) -> tuple[float | None, float | None]:
    """The mean and the sample standard deviation, each where there are enough values."""
    return (
        float(np.mean(values)) if len(values) else None,
        float(np.std(values, ddof=1)) if len(values) > 1 else None,
    )


def judge(family: Sequence[Sequence[float]], folds: int = 0) -> list[Estimate]:
    """A paired t test for each list of differences, one a seed, with Holm's correction over all of them.

    A comparison with too few seeds to test still counts, so that failed runs do not lower the others' bar.
    With `folds`, each difference is that of one fold in a cross-validation of so many.
    """
    means = np.array([np.mean(own) if len(own) else np.nan for own in family])
    errors = np.array([standard_error(own, folds) for own in family], float)
    freedom = [len(own) - 1 for own in family]
    lows, highs = stats.t.interval(1 - ALPHA, freedom, means, errors)
    adjusted = holm(np.nan_to_num(2 * stats.t.sf(abs(means) / errors, freedom), nan=1).tolist())
    estimates = []
    for own, mean, error, low, high, p in zip(family, means, errors, lows, highs, adjusted, strict=True):
        if np.isnan(error):
            verdict = CANNOT_TELL if len(own) > 1 else NO_VERDICT
            estimates.append(Estimate(float(mean) if len(own) else None, verdict=verdict))
        else:
            verdict = CANNOT_TELL if p >= ALPHA else HELPS if mean > 0 else HURTS
            estimates.append(Estimate(float(mean), (float(low), float(high)), p, verdict, float(error)))
    return estimates


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted p values, which bound the chance of any false finding even if the tests are dependent."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return np.maximum.accumulate(scaled).clip(max=1)[np.argsort(order)].tolist()


def standard_error(differences: Sequence[float], folds: int = 0) -> float | None:
    """The standard error of the differences' mean, or None if they cannot tell it.

    The folds of a cross-validation share most of their training images, so they are not independent. Nadeau
    and Bengio's correction adds, to 1/n of the variance, the ratio of test images to training images.
    Of K folds one is test and one is val, so that is 1/(K − 2).
    """
    _, spread = mean_and_spread(differences)
    # Equal differences mean that the seed changed nothing or the score is coarse, not that we are certain.
    if spread is None or spread < 1e-9:
        return None
    return spread * (1 / len(differences) + (1 / (folds - 2) if folds else 0)) ** 0.5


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
