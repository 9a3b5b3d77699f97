"""From paired differences between runs to an interval and a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

ALPHA = 0.05
HELPS, HURTS, CANNOT_TELL, NO_VERDICT = "helps", "hurts", "cannot tell", "no verdict"

Interval = tuple[float, float]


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
