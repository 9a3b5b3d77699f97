"""A study file: what it compares, and the rules that keep that fair. docs/studies.md describes its keys."""

import difflib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from contreg_d2.config.loading import find_config
from contreg_d2.errors import UserError
from contreg_d2.evaluation.paired import METRIC_IOUS
from contreg_d2.evaluation.results import MASK_METRICS
from contreg_d2.files import require_version
from contreg_d2.schema.values import flatten, parse_yaml, read_yaml

MAX_RUNS = 10_000

Grid = dict[str, list[Any]]
STUDY_VERSION = 1
_TEXT_KEYS = ("TITLE", "BASELINE", "METRIC", "OUTPUT_DIR")
_SEED_KEYS = ("SEEDS", "SEARCH_SEEDS")
_NUMBER_KEYS = ("FOLDS", "MINUTES")
_STUDY_KEYS = (*_TEXT_KEYS, *_SEED_KEYS, *_NUMBER_KEYS, "STUDY_VERSION", "CONFIG", "SET", "AXES", "ARMS")
_ARM_KEYS = ("CONFIG", "SET", "AXES", "SEARCH")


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
    if study.metric not in (metrics := [*METRIC_IOUS, *MASK_METRICS]):
        raise UserError(f"METRIC must be {' or '.join(metrics)}, not {study.metric}")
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


def load_study(name: str | Path, overrides: Sequence[str] = ()) -> Study:
    """Read a study file, or a shipped one such as "studies/quick.yaml", and apply `KEY VALUE` pairs."""
    path = find_config(name)
    content = read_yaml(path)
    require_version(content.get("STUDY_VERSION", STUDY_VERSION), STUDY_VERSION, path)
    if len(overrides) % 2:
        raise UserError(f"overrides come in KEY VALUE pairs, and {overrides[-1]} has no partner")
    try:
        study = _build(path, content, dict(zip(overrides[::2], overrides[1::2], strict=True)))
        check_study(study)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return study


def _build(path: Path, content: dict[str, Any], overrides: dict[str, str]) -> Study:
    if not content.get("ARMS"):
        raise UserError("not a study file: it has no ARMS. For an example, see studies/quick.yaml")
    _known_keys(content, _STUDY_KEYS, "the study")
    arms = {
        str(name): _arm(str(name), _section(content["ARMS"], name), content.get("CONFIG"))
        for name in _section(content, "ARMS")
    }
    settings, axes = dict(flatten(_section(content, "SET"))), _grid(content, "AXES")
    grids = [axes, *(grid for arm in arms.values() for grid in (arm.axes, arm.search))]
    for key, text in overrides.items():
        if setters := [name for name, arm in arms.items() if key in arm.settings]:
            raise UserError(f"the arm {setters[0]} sets {key} itself, so change it in the file")
        if key in _TEXT_KEYS:
            content[key] = text
        elif key in _SEED_KEYS:
            content[key] = _as_list(key, text)
        elif key in _NUMBER_KEYS:
            content[key] = parse_yaml(f"value: {text}", key)["value"]
        elif varied := [grid for grid in grids if key in grid]:
            for grid in varied:
                grid[key] = _as_list(key, text)
        else:
            settings[key] = text
    folds, minutes = content.get("FOLDS", 0), content.get("MINUTES", 0)
    if type(folds) is not int or not (folds == 0 or 3 <= folds <= MAX_RUNS):
        raise UserError(f"FOLDS must be a whole number from 3 up, or 0 for none, not {folds!r}")
    if type(minutes) not in (int, float) or not 0 <= minutes < math.inf:
        raise UserError(f"MINUTES must be a number above 0, or 0 for no time budget, not {minutes!r}")
    return Study(
        path=path,
        title=str(content.get("TITLE") or f"Study {path.stem}"),
        output_dir=Path(str(content.get("OUTPUT_DIR") or Path("output", "studies", path.stem))),
        metric=str(content.get("METRIC", "AP50")),
        seeds=_seeds(content, "SEEDS", [*range(folds or 5)]),
        search_seeds=_seeds(content, "SEARCH_SEEDS", [100]),
        baseline=str(content.get("BASELINE", next(iter(arms)))),
        settings=settings,
        axes=axes,
        arms=arms,
        folds=folds,
        minutes=minutes,
    )


def _arm(name: str, content: Mapping[str, Any], shared_config: Any) -> ArmSpec:
    _known_keys(content, _ARM_KEYS, f"the arm {name}")
    config = content.get("CONFIG", shared_config)
    if not isinstance(config, str):
        raise UserError(f"the arm {name} needs a CONFIG: the name of one config file")
    settings = dict(flatten(_section(content, "SET")))
    return ArmSpec(config, settings, _grid(content, "AXES"), _grid(content, "SEARCH"))


def _known_keys(content: Mapping[str, Any], known: Sequence[str], owner: str) -> None:
    for key in content:
        if key not in known:
            similar = difflib.get_close_matches(str(key).upper(), known, n=1)
            advice = f"did you mean {similar[0]}?" if similar else "config keys go under SET"
            raise UserError(f"unknown key {key} in {owner}; {advice}")


def _section(content: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    section = content.get(key) or {}
    if not isinstance(section, dict):
        raise UserError(f"{key} must hold keys with values, not {section!r}")
    return section


def _grid(content: Mapping[str, Any], name: str) -> Grid:
    grid = dict(flatten(_section(content, name)))
    for key, values in grid.items():
        if not isinstance(values, list):
            raise UserError(f"{name}: {key} must be a list of values, not {values!r}")
    return grid


def _as_list(key: str, text: str) -> list[Any]:
    if not text.startswith("["):
        return [int(text) if text.isdecimal() and key in _SEED_KEYS else text]
    return parse_yaml(f"values: {text}", key)["values"]


def _seeds(content: Mapping[str, Any], key: str, default: list[int]) -> list[int]:
    seeds = content.get(key, default)
    whole = isinstance(seeds, list) and all(type(seed) is int and 0 <= seed < 2**32 for seed in seeds)
    if not (whole and seeds and len(set(seeds)) == len(seeds)):
        raise UserError(
            f"{key} must list different whole numbers from 0 up, such as [0, 1, 2], not {seeds!r}"
        )
    return seeds
