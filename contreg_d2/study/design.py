"""What a study compares, and the rules that keep the comparison fair."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from contreg_d2.errors import UserError
from contreg_d2.evaluation.paired import METRIC_IOUS

MAX_RUNS = 10_000

Grid = dict[str, list[Any]]


@dataclass(frozen=True)
class ArmSpec:
    """One entry under ARMS: its CONFIG, SET, AXES and SEARCH, with dotted config keys."""

    config: str
    settings: dict[str, Any]
    axes: Grid
    search: Grid


@dataclass(frozen=True)
class Study:
    """A checked study file, with the command line's changes.

    Attributes:
        settings: its SET.
        folds: of cross-validation, or 0 for the data's own splits.
        minutes: the time budget of every run, or 0.
    """

    path: Path
    title: str
    output_dir: Path
    metric: str
    seeds: list[int]
    search_seeds: list[int]
    baseline: str
    settings: dict[str, Any]
    axes: Grid
    arms: dict[str, ArmSpec]
    folds: int = 0
    minutes: float = 0

    @property
    def time_budget(self) -> dict[str, Any]:
        """The config keys that give every run `minutes`, and let nothing end it sooner."""
        keys = {"SOLVER.MAX_MINUTES": self.minutes, "SOLVER.MAX_ITER": 0, "SOLVER.PATIENCE_EPOCHS": 0}
        return keys if self.minutes else {}

    def fold_of(self, seed: int) -> dict[str, int]:
        """The config keys that choose the fold on which the runs of `seed` are tested."""
        return {"DATASETS.FOLDS": self.folds, "DATASETS.FOLD": seed % self.folds} if self.folds else {}


def is_placeholder(key: str) -> bool:
    """Whether an axis fills `{its name}` in the arms' CONFIG. Those are lower case, unlike config keys."""
    return key.islower() and "." not in key


def check_study(study: Study) -> None:
    """Refuse a study whose comparisons would not be fair, or that is too large."""
    if study.metric not in METRIC_IOUS:
        raise UserError(f"METRIC must be {' or '.join(METRIC_IOUS)}, not {study.metric}")
    if study.baseline not in study.arms:
        raise UserError(f"BASELINE {study.baseline} is not one of the arms: {', '.join(study.arms)}")
    if study.arms[study.baseline].axes:
        raise UserError(f"the baseline {study.baseline} cannot have AXES of its own; give them to the study")
    if any(arm.search for arm in study.arms.values()) and set(study.seeds) & set(study.search_seeds):
        raise UserError("SEEDS and SEARCH_SEEDS overlap, so a search's luck would count as a gain")
    if study.folds:
        _check_folds(study)
    runs = 0
    for name, arm in study.arms.items():
        own = [*study.axes, *arm.settings, *arm.axes, *arm.search]
        for key in [*study.settings, *own]:
            if key in ("SEED", "OUTPUT_DIR"):
                raise UserError(f"the study gives each run its {key}; use its own keys SEEDS and OUTPUT_DIR")
            if key in ("DATASETS.FOLDS", "DATASETS.FOLD"):
                raise UserError(f"the study gives each run its {key}; use its own key FOLDS")
            if key in study.time_budget:
                raise UserError(f"MINUTES gives every arm the same time, so {key} cannot be set as well")
            if own.count(key) > 1:
                raise UserError(f"the arm {name} gets {key} from more than one of SET, AXES and SEARCH")
        for key, values in (study.axes | arm.axes | arm.search).items():
            if not values:
                raise UserError(f"{key} has no values")
            if is_placeholder(key) and not any(f"{{{key}}}" in other.config for other in study.arms.values()):
                raise UserError(f"no CONFIG holds {{{key}}}, and config keys are upper case")
        trials = _size(arm.search) * len(study.search_seeds) if arm.search else 0
        runs += _size(study.axes) * _size(arm.axes) * (len(study.seeds) + trials)
    if runs > MAX_RUNS:
        raise UserError(f"it asks for {runs:,} runs, past the limit of {MAX_RUNS:,}")


def _check_folds(study: Study) -> None:
    uses = Counter(seed % study.folds for seed in study.seeds)
    if len(uses) < study.folds or len(set(uses.values())) > 1:
        raise UserError(
            f"seed s is tested on fold s modulo {study.folds}, and each fold needs as many seeds as the "
            f"others: give SEEDS {[*range(study.folds)]}, or twice as many"
        )
    if any(arm.search for arm in study.arms.values()):
        raise UserError(
            "with FOLDS every image is tested on, so a SEARCH would choose on test images; "
            "give the arm AXES in its place, and the verdicts allow for the number of values"
        )


def _size(grid: Grid) -> int:
    return math.prod(len(values) for values in grid.values())
