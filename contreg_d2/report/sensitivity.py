"""How small a gain a study could detect, and how large a one luck could give: a table and sentences."""

import math
from statistics import median_high, median_low

from .comparison import Comparison, Condition, Gain
from .power import MOST_SEEDS, best_by_luck, detectable_gain, seeds_needed
from .tables import ABSENT, Table, by_condition, number

_GAINS = (0.5, 1, 2, 4)
_TOO_MANY = f"over {MOST_SEEDS:,}"


def smallest_gain(gain: Gain, comparison: Comparison) -> float | None:
    """The smallest true gain that this comparison could detect, or None if its noise is unknown."""
    error = gain.estimate.error
    return error and detectable_gain(error, len(gain.differences), len(comparison.gains))


def sensitivity_table(comparison: Comparison) -> Table | None:
    """A row for each comparison whose noise is known."""
    rows = [
        (
            gain.condition,
            [gain.name, number(smallest, "+.1f"), *(_seeds(g, gain, comparison) for g in _GAINS)],
        )
        for gain in comparison.gains
        if (smallest := smallest_gain(gain, comparison))
    ]
    header = ["Arm", "Smallest detectable gain", *(f"Seeds for {size:+g}" for size in _GAINS)]
    return by_condition(f"What the study can detect in {comparison.metric}", header, rows) if rows else None


def sensitivity_findings(comparison: Comparison) -> list[str]:
    """The detectable gain of the middle comparison and, among several arms, the best gain by luck."""
    known = {gain.estimate.error: gain for gain in comparison.gains if gain.estimate.error}
    if not known:
        return []
    middle = known[median_high(known)]
    sentences = [
        f"{'A typical comparison here' if len(known) > 1 else 'This study'} could detect a true gain of "
        f"{smallest_gain(middle, comparison):+.1f} {comparison.metric}, four times in five. "
        f"A gain of +1 would need {_seeds(1, middle, comparison)} seeds."
    ]
    rivals = [gain for gain in comparison.gains if gain.estimate.error and not gain.averaged]
    if len(rivals) > 1:
        errors: dict[Condition, list[float]] = {}
        for gain in rivals:
            errors.setdefault(gain.condition, []).append(gain.estimate.error or 0)
        luck = best_by_luck(list(errors.values()), median_low(len(gain.differences) for gain in rivals))
        sentences.append(
            f"By luck alone, the best of {len(rivals)} gains would be {luck.expected:+.1f} on average, and "
            f"above {luck.rare:+.1f} in one study of 20. The best here is "
            f"{max(gain.estimate.mean or 0 for gain in rivals):+.1f}."
        )
    return sentences


def _seeds(size: float, gain: Gain, comparison: Comparison) -> str:
    """How many seeds would detect a true gain of `size`, at the noise of this comparison."""
    error, smallest = gain.estimate.error, smallest_gain(gain, comparison)
    if error is None or smallest is None:
        return ABSENT
    if not (folds := comparison.folds):
        seeds = seeds_needed(size, error * len(gain.differences) ** 0.5, len(comparison.gains))
        return str(seeds or _TOO_MANY)
    if smallest <= size:
        return str(gain.seeds)
    # At best, all of the folds' spread is seed noise, which more seeds on the same folds average away.
    seeds = folds * math.ceil(gain.seeds * (smallest / size) ** 2 / folds)
    return f"at least {seeds}" if seeds <= MOST_SEEDS else _TOO_MANY
