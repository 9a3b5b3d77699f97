"""What a comparison shows, how small a gain it could detect, and what to beware of."""

import math
from collections import Counter
from statistics import fmean, median_high, median_low

from .comparison import Arm, Comparison, Condition, Gain, condition_text, marked
from .statistics import (
    CANNOT_TELL,
    HELPS,
    HURTS,
    MOST_SEEDS,
    NO_VERDICT,
    best_by_luck,
    detectable_gain,
    seeds_needed,
)
from .tables import ABSENT, Table, by_condition, interval_text, number

_MAX_SENTENCES = 8
_FEW_GROUPS = 20
_UNEQUAL_TIME = 1.2
_GAINS = (0.5, 1, 2, 4)
_TOO_MANY = f"over {MOST_SEEDS:,}"


def findings(comparison: Comparison) -> list[str]:
    """The verdicts, then what the study could detect and what luck would give."""
    return [*_verdicts(comparison), *sensitivity_findings(comparison)]


def _verdicts(comparison: Comparison) -> list[str]:
    """A sentence for each comparison or, in a large study, a count and the clear cases."""
    gains = comparison.gains
    if len(gains) <= _MAX_SENTENCES:
        return [_sentence(gain, comparison) for gain in gains]
    counts = Counter(gain.estimate.verdict for gain in gains)
    tally = "; ".join(f"{v}, {counts[v]}" for v in (HELPS, HURTS, CANNOT_TELL, NO_VERDICT) if counts[v])
    clear = [gain for gain in gains if gain.estimate.verdict in (HELPS, HURTS)]
    sentences = [_sentence(gain, comparison) for gain in clear if len(clear) < _MAX_SENTENCES]
    return [f"Of {len(gains)} comparisons: {tally}.", *sentences]


def cautions(comparison: Comparison) -> list[str]:
    """A sentence for each reason to trust the comparison less."""
    arms, notes = comparison.arms, []
    if missing := sum(len(arm.missing) for arm in arms):
        notes.append(
            f"{missing} of {missing + sum(len(arm.runs) for arm in arms)} runs have no result. A gain rests "
            "on the seeds that both arms finished, which flatters an arm that fails on its bad seeds."
        )
    if lost := sum(trial.score is None for arm in arms for trial in arm.trials):
        notes.append(f"The search has no score for {lost} of its candidates.")
    if comparison.split == "val":
        notes.append("There is no test split. Val also chose each run's checkpoint, so its scores run high.")
    scores = [run.scores[comparison.split] for arm in arms for run in arm.runs.values()]
    if leaky := sum(own.without_leaks is not None for own in scores):
        notes.append(
            f"In {leaky} of {len(scores)} runs, {comparison.split} shows parts that the model trained on, so "
            "the scores run high. Each run's own report gives its scores without those images."
        )
    sizes = [groups.max() + 1 for groups in comparison.test_sets.values()]
    fewest = min(sizes, default=_FEW_GROUPS) * max(1, comparison.folds)
    if fewest < _FEW_GROUPS:
        notes.append(
            f"Independent images or groups in {comparison.split}: only {fewest}, "
            "so the intervals over images are too narrow."
        )
    if comparison.mismatched:
        names = "; ".join(arm.label for arm in comparison.mismatched)
        notes.append(f"Not compared, because the runs were scored on different images or boxes: {names}.")
    notes += filter(None, map(_unequal_time, comparison.conditions.values()))
    collapsed = Counter(arm.name for arm in arms for run in arm.runs.values() if run.summary.collapsed)
    if collapsed:
        totals = Counter(arm.name for arm in arms for _ in arm.runs)
        names = "; ".join(f"{name}, {count} of {totals[name]} runs" for name, count in collapsed.items())
        notes.append(f"The continuity loss collapsed, after which it teaches the detector little: {names}.")
    return notes


def _unequal_time(arms: list[Arm]) -> str:
    """A caution if arms with a time budget trained for unequal times, as when one ran out of epochs first."""
    minutes = {
        arm.label: fmean(run.summary.train_seconds / 60 for run in arm.runs.values())
        for arm in arms
        if any(run.timed for run in arm.runs.values())
    }
    if not minutes or max(minutes.values()) <= _UNEQUAL_TIME * min(minutes.values()):
        return ""
    times = "; ".join(f"{label}, {value:.3g}" for label, value in minutes.items())
    return f"The arms had a time budget, but did not train equally long. Minutes a run: {times}."


def _sentence(gain: Gain, comparison: Comparison) -> str:
    estimate, metric, unit = gain.estimate, comparison.metric, comparison.unit
    subject = f"{gain.name} ({condition_text(gain.condition)})" if gain.condition else gain.name
    if estimate.mean is None:
        return f"{subject}: no verdict, since no run pairs with one of the baseline."
    size = f"{estimate.mean:+.1f} {metric}"
    if estimate.verdict == NO_VERDICT:
        return f"{subject}: no verdict from one {unit}. It differs by {size}, which may be seed noise."
    if estimate.interval is None:
        return f"{subject}: cannot tell. Every {unit} differs by {size}, so the noise cannot be estimated."
    sentence = f"{subject}: {estimate.verdict}. {size}, 95 % interval {interval_text(estimate.interval)}."
    if estimate.verdict == CANNOT_TELL and estimate.interval[0] * estimate.interval[1] > 0:
        return f"{sentence} Among this many comparisons, that could be chance."
    if estimate.verdict != CANNOT_TELL and gain.image_interval:
        low, high = gain.image_interval
        return f"{sentence} Other images might not show it." if low <= 0 <= high else sentence
    return sentence


def smallest_gain(gain: Gain, comparison: Comparison) -> float | None:
    """The smallest true gain that this comparison could detect, or None if its noise is unknown."""
    error = gain.estimate.error
    return error and detectable_gain(error, len(gain.differences), len(comparison.gains))


def sensitivity_table(comparison: Comparison) -> Table | None:
    """A row for each comparison whose noise is known."""
    rows = [
        (
            gain.condition,
            [
                marked(gain.name, gain.collapsed),
                number(smallest, "+.1f"),
                *(_seeds(g, gain, comparison) for g in _GAINS),
            ],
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
