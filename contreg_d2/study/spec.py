"""Reads a study file. docs/studies.md describes its keys."""

import difflib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from contreg_d2.config.loading import find_config
from contreg_d2.errors import UserError
from contreg_d2.files import require_version
from contreg_d2.schema.values import flatten, parse_yaml, read_yaml

from .design import MAX_RUNS, ArmSpec, Grid, Study, check_study

STUDY_VERSION = 1
_TEXT_KEYS = ("TITLE", "BASELINE", "METRIC", "OUTPUT_DIR")
_SEED_KEYS = ("SEEDS", "SEARCH_SEEDS")
_NUMBER_KEYS = ("FOLDS", "MINUTES")
_STUDY_KEYS = (*_TEXT_KEYS, *_SEED_KEYS, *_NUMBER_KEYS, "STUDY_VERSION", "CONFIG", "SET", "AXES", "ARMS")
_ARM_KEYS = ("CONFIG", "SET", "AXES", "SEARCH")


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
