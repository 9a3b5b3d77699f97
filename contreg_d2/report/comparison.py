"""A set of arms, each compared with the baseline of its condition."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from contreg_d2.evaluation.paired import METRIC_IOUS, draw_images, percentile_interval, resampled_ap
from contreg_d2.runs.finished import Run

from .statistics import Estimate, Interval, judge

FRACTION_KEY = "DATASETS.TRAIN_FRACTION"
AVERAGE = "average"  # stands for an axis's value in a gain that is averaged over that axis
COLLAPSE_MARK = " †"

Condition = tuple[tuple[str, Any], ...]  # a value for each axis of the study


def short_key(key: str) -> str:
    """A config key as a report shows it."""
    return key.removeprefix("MODEL.CONTINUITY.")


def value_text(key: str, value: Any) -> str:
    """A key's value as a report shows it: a training fraction in per cent."""
    return f"{100 * value:g} %" if key == FRACTION_KEY else str(value)


def settings_text(settings: Mapping[str, Any]) -> str:
    """Config keys with their values, in one line."""
    return ", ".join(f"{short_key(key)} {value_text(key, value)}" for key, value in settings.items())


def condition_text(condition: Condition) -> str:
    """A condition in one line, leaving out the names of axes whose values speak for themselves."""
    return ", ".join(
        f"{short_key(key)} {value}" if key.isupper() and key != FRACTION_KEY else value_text(key, value)
        for key, value in condition
    )


def marked(text: str, collapsed: int) -> str:
    """The text, with a mark if it stands for any run that collapsed."""
    return text + COLLAPSE_MARK if collapsed else text


def without_fraction(condition: Condition) -> Condition:
    """A condition less its training fraction."""
    return tuple(pair for pair in condition if pair[0] != FRACTION_KEY)


@dataclass(frozen=True)
class Trial:
    """One candidate of a search."""

    settings: Mapping[str, Any]
    score: float | None  # on validation; None unless all its runs finished
    chosen: bool = False
    problem: str = ""
    collapsed: bool = False


@dataclass(frozen=True, eq=False)
class Arm:
    """One setting of a study, in one condition, with its runs."""

    name: str
    runs: Mapping[int, Run]  # the finished ones, by seed
    condition: Condition = ()
    missing: Mapping[int, str] = field(default_factory=dict)  # why each other seed has no result
    trials: Sequence[Trial] = ()

    @property
    def label(self) -> str:
        """The name, with the condition if there is one."""
        return f"{self.name} ({condition_text(self.condition)})" if self.condition else self.name

    @property
    def collapsed(self) -> int:
        """In how many of its runs the continuity loss collapsed."""
        return sum(bool(run.summary.collapsed) for run in self.runs.values())

    def weakest(self, figure: str) -> float | None:
        """The mean of `Run.weakest` over the runs that have it."""
        values = [value for run in self.runs.values() if (value := run.weakest(figure)) is not None]
        return float(np.mean(values)) if values else None

    def scores(self, split: str, metric: str) -> list[float]:
        """A figure of results.json, such as "AP50", for each run that has it."""
        values = (run.scores[split].metric(metric) for run in self.runs.values())
        return [value for value in values if value is not None]


@dataclass(frozen=True)
class Gain:
    """An arm's score less the baseline's, in one condition or `averaged` over several."""

    name: str
    condition: Condition
    differences: list[float]  # one a seed or, in a cross-validation, one a fold
    estimate: Estimate
    image_interval: Interval | None
    averaged: bool
    seeds: int = 0
    collapsed: int = 0  # of the arm's runs


@dataclass(frozen=True)
class Comparison:
    """All arms of a study, with the name of the baseline and the figure to compare them by."""

    title: str
    arms: Sequence[Arm]
    baseline: str
    metric: str = "AP50"

    @cached_property
    def split(self) -> str:
        """The split to compare on: test, if every run has one."""
        tested = all("test" in run.scores for arm in self.arms for run in arm.runs.values())
        return "test" if tested else "val"

    @cached_property
    def conditions(self) -> dict[Condition, list[Arm]]:
        """The arms of each condition."""
        groups: dict[Condition, list[Arm]] = {}
        for arm in self.arms:
            groups.setdefault(arm.condition, []).append(arm)
        return groups

    @cached_property
    def arm_names(self) -> list[str]:
        """Each name once, the baseline's first."""
        return list(dict.fromkeys([self.baseline, *(arm.name for arm in self.arms)]))

    @cached_property
    def folds(self) -> int:
        """The number of folds if an arm's runs tested different folds of a cross-validation, or else 0."""
        varied = [arm for arm in self.arms if len({run.fold for run in arm.runs.values()}) > 1]
        return min((run.folds for arm in varied for run in arm.runs.values()), default=0)

    @property
    def unit(self) -> str:
        """What gives one observation of a gain: "seed" or "fold"."""
        return "fold" if self.folds else "seed"

    @cached_property
    def mismatched(self) -> list[Arm]:
        """The arms whose runs and their baseline's were not scored on the same boxes, fold by fold."""

        def differs(arm: Arm) -> bool:
            base = self.baseline_of(arm).runs
            truths = {
                (base.get(seed, run).fold if self.folds else 0, run.evaluation(self.split).fingerprint)
                for seed, run in [*arm.runs.items(), *base.items()]
            }
            return len(truths) > len({fold for fold, _ in truths})

        return [arm for arm in self.arms if differs(arm)]

    @cached_property
    def test_sets(self) -> dict[int, np.ndarray]:
        """The parts of the images in each set that runs were scored on, by its fingerprint."""
        sets = defaultdict(list)
        for run in (run for arm in self.arms for run in arm.runs.values()):
            sets[run.evaluation(self.split).fingerprint].append(run.parts(self.split))
        # A run that stored no parts sees more of them than there are.
        return {truth: min(parts, key=np.max) for truth, parts in sets.items()}

    def baseline_of(self, arm: Arm) -> Arm:
        """The baseline of an arm's condition."""
        return next(other for other in self.conditions[arm.condition] if other.name == self.baseline)

    @cached_property
    def gains(self) -> list[Gain]:
        """Every comparison of the study: each arm in each condition, then its averages over conditions."""
        rivals = [arm for arm in self.arms if arm.name != self.baseline]
        pools: dict[tuple[str, Condition], list[Arm]] = {}
        for arm in rivals:
            pooled = tuple((key, value if key == FRACTION_KEY else AVERAGE) for key, value in arm.condition)
            pools.setdefault((arm.name, pooled), []).append(arm)
        groups = [(arm.condition, [arm]) for arm in rivals]
        groups += [(condition, arms) for (_, condition), arms in pools.items() if len(arms) > 1]

        pairs = [self._pairs(arms) for _, arms in groups]
        # Conditions share their seeds, so an average over them is still one observation a seed.
        differences = [
            [float(np.mean([self._score(run) - self._score(base) for run, base in unit])) for unit in units]
            for units in pairs
        ]
        return [
            Gain(
                arms[0].name,
                condition,
                values,
                estimate,
                self._image_interval(units),
                averaged=len(arms) > 1,
                seeds=sum(map(len, units)) // len(arms),
                collapsed=sum(arm.collapsed for arm in arms),
            )
            for (condition, arms), units, values, estimate in zip(
                groups, pairs, differences, judge(differences, self.folds), strict=True
            )
        ]

    def _pairs(self, arms: Sequence[Arm]) -> list[list[tuple[Run, Run]]]:
        """For each seed or fold, each arm's runs with its baseline's, of the seeds that gave every score."""
        if any(arm in self.mismatched for arm in arms):
            return []
        sides = [*arms, *map(self.baseline_of, arms)]
        units: dict[int, list[tuple[Run, Run]]] = {}
        for seed, first in arms[0].runs.items():
            if all(seed in side.runs and self._score(side.runs[seed]) is not None for side in sides):
                pairs = [(arm.runs[seed], self.baseline_of(arm).runs[seed]) for arm in arms]
                units.setdefault(first.fold if self.folds else seed, []).extend(pairs)
        return list(units.values())

    def _score(self, run: Run) -> Any:
        return run.scores[self.split].metric(self.metric)

    def _image_interval(self, units: list[list[tuple[Run, Run]]]) -> Interval | None:
        if self.metric not in METRIC_IOUS:  # only boxes are matched again
            return None
        resampled = [
            np.mean([self._resampled[run] - self._resampled[base] for run, base in unit], axis=0)
            for unit in units
        ]
        return percentile_interval(np.mean(resampled, axis=0)) if resampled else None

    @cached_property
    def _resampled(self) -> dict[Run, np.ndarray]:
        """Runs that share a test set share its draws, which is what pairs them."""
        draws = {truth: draw_images(groups, seed=truth) for truth, groups in self.test_sets.items()}
        scored = {run: run.evaluation(self.split) for arm in self.arms for run in arm.runs.values()}
        return {run: resampled_ap(e.matcher, draws[e.fingerprint], self.metric) for run, e in scored.items()}
