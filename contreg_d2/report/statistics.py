"""From paired differences between runs to an interval and a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import ttest_1samp

from contreg_d2.evaluation.bootstrap import percentile_interval  # noqa: F401  # old name

ALPHA = 0.05
HELPS, HURTS, CANNOT_TELL, NO_VERDICT = "helps", "hurts", "cannot tell", "no verdict"

Interval = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    """The mean of a comparison's differences, with its interval, its p after Holm and its verdict."""

    mean: float | None = None
    interval: Interval | None = None  # 95 %, for this comparison alone
    adjusted_p: float | None = None
    verdict: str = NO_VERDICT


def mean_and_spread(values: Sequence[float]) -> tuple[float | None, float | None]:
    """The mean and the sample standard deviation, each where there are enough values."""
    return (
        float(np.mean(values)) if len(values) else None,
        float(np.std(values, ddof=1)) if len(values) > 1 else None,
    )


def judge(family: Sequence[Sequence[float]]) -> list[Estimate]:
    """A paired t test for each list of differences, one a seed, with Holm's correction over all of them.

    A comparison with too few seeds to test still counts, so that failed runs do not lower the others' bar.
    """
    tests = [_t_test(differences) for differences in family]
    estimates = []
    for differences, (interval, _), p in zip(family, tests, holm([p for _, p in tests]), strict=True):
        mean, _ = mean_and_spread(differences)
        if mean is None or interval is None:
            estimates.append(Estimate(mean, verdict=CANNOT_TELL if len(differences) > 1 else NO_VERDICT))
        else:
            verdict = CANNOT_TELL if p >= ALPHA else HELPS if mean > 0 else HURTS
            estimates.append(Estimate(mean, interval, p, verdict))
    return estimates


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted p values, which bound the chance of any false finding even if the tests are dependent."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return np.maximum.accumulate(scaled).clip(max=1)[np.argsort(order)].tolist()


def _t_test(differences: Sequence[float]) -> tuple[Interval | None, float]:
    _, spread = mean_and_spread(differences)
    # Equal differences mean that the seed changed nothing or the score is coarse, not that we are certain.
    if spread is None or spread < 1e-9:
        return None, 1.0
    test = ttest_1samp(differences, 0)
    low, high = test.confidence_interval(1 - ALPHA)
    return (float(low), float(high)), float(test.pvalue)
