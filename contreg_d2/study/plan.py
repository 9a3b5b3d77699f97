"""Expands a study into its arms in each condition, with every config loaded and checked."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from contreg_d2.config.defaults import default_config
from contreg_d2.config.loading import find_config, load_as_of, own_keys
from contreg_d2.config.stored import portable_config
from contreg_d2.errors import UserError
from contreg_d2.report.comparison import Condition, settings_text
from contreg_d2.runs.folder import RunFolder
from contreg_d2.runs.upgrade import scores_of
from contreg_d2.schema.keys import DATA_FOLDERS, needs_boxes

from .jobs import Folders, Job, Request, StudyData, as_request, first_version
from .spec import ArmSpec, Grid, Study, is_placeholder

_MAX_NAME_BYTES = 120

_SURFACE = "MODEL.SURFACE.ENABLED"


@dataclass(frozen=True)
class Candidate:
    """One point of an arm's search, or the arm's only settings."""

    settings: dict[str, Any]  # those under search
    request: Request
    trials: list[Job]  # one for each search seed

    def score(self, metric: str) -> float | None:
        """The mean on validation. Nothing else of a trial's results is ever used."""
        if not all(job.finished for job in self.trials):
            return None
        scores = [
            scores_of(RunFolder(job.folder).read_results())["val"].metric(metric) for job in self.trials
        ]
        return None if None in scores else sum(filter(None, scores)) / len(scores)


@dataclass(frozen=True, eq=False)
class PlannedArm:
    """One arm, or one variant of it, at one combination of the study's axes."""

    name: str
    condition: Condition
    folder: Path  # the parent of its reported runs
    candidates: list[Candidate]  # without a search, one that has no trials

    @property
    def searched(self) -> bool:
        """Whether its settings are chosen by a search."""
        return bool(self.candidates[0].trials)


class Plan:
    """Every run that a study asks for, each with its folder. Making a plan writes nothing."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.data = StudyData(study.output_dir)
        self._folders = Folders(self.data)
        self._version = first_version(study.output_dir)  # under other defaults, new runs would be no pairs
        self._jobs: dict[PlannedArm, dict[int, Job]] = {}
        self.arms = [
            self._arm(name, spec, condition, variant)
            for condition in _points(study.axes)
            for name, spec in study.arms.items()
            for variant in _points(spec.axes)
        ]
        if len({(arm.name, arm.condition) for arm in self.arms}) < len(self.arms):
            raise UserError(f"{study.path}: an axis repeats a value")

    @property
    def trials(self) -> list[Job]:
        """The runs of all searches."""
        return [job for arm in self.arms for candidate in arm.candidates for job in candidate.trials]

    def choice(self, arm: PlannedArm) -> Candidate | None:
        """The best candidate, once each has finished or failed. A tie goes to the first."""
        if not arm.searched:
            return arm.candidates[0]
        if not all(job.finished or job.failure for candidate in arm.candidates for job in candidate.trials):
            return None
        scored = [(candidate.score(self.study.metric), candidate) for candidate in arm.candidates]
        best = max((score for score, _ in scored if score is not None), default=None)
        return None if best is None else next(candidate for score, candidate in scored if score == best)

    def reported_jobs(self, arm: PlannedArm) -> dict[int, Job]:
        """By seed, and empty while the arm has no choice. Ask only when its search is over."""
        if arm not in self._jobs and (chosen := self.choice(arm)):
            self._jobs[arm] = {
                seed: self._folders.job(arm.folder, chosen.request | self.study.fold_of(seed), seed)
                for seed in self.study.seeds
            }
        return self._jobs.get(arm, {})

    def _arm(
        self, name: str, spec: ArmSpec, condition: dict[str, Any], variant: dict[str, Any]
    ) -> PlannedArm:
        study, points = self.study, list(_points(spec.search))
        try:
            configs = [self._config(spec, condition | variant | point) for point in points]
        except UserError as error:
            raise UserError(f"{study.path}, arm {name}: {error}") from None
        condition, variant = _as_loaded(condition, configs[0]), _as_loaded(variant, configs[0])
        place = Path(_folder_name(condition), _folder_name({"": name} | variant))
        candidates = []
        for point, cfg in zip(points, configs, strict=True):
            # Without the keys of unused plug-ins, or installing one would make every run a new one.
            settings, request = _as_loaded(point, cfg), as_request(portable_config(cfg))
            for key in filter(request.get, DATA_FOLDERS):
                request[key] = str(Path(request[key]).expanduser().resolve())
            parent = study.output_dir / "search" / place / _folder_name(settings)
            trials = [self._folders.job(parent, request, seed) for seed in study.search_seeds if spec.search]
            candidates.append(Candidate(settings, request, trials))
        label = f"{name}, {settings_text(variant)}" if variant else name
        return PlannedArm(label, tuple(condition.items()), study.output_dir / "runs" / place, candidates)

    def _config(self, spec: ArmSpec, point: dict[str, Any]) -> CfgNode:
        study, config, overrides = self.study, spec.config, []
        for key, value in (
            study.settings | spec.settings | point | study.time_budget | study.fold_of(0)
        ).items():
            if key in point and is_placeholder(key):
                config = config.replace(f"{{{key}}}", str(value))
            else:
                overrides += [key, value]
        path = find_config(config, study.path.parent)
        cfg = load_as_of(self._version, path, overrides)
        # A study compares detectors, so the recipes' surface model would only cost it time.
        if needs_boxes(cfg) and _SURFACE not in [*overrides[::2], *own_keys(path)]:
            cfg.MODEL.SURFACE.ENABLED = False
        _require_network(cfg)
        return cfg


def _require_network(cfg: CfgNode) -> None:
    """Refuse a MODEL.TIMM.NAME that timm does not know. A name on a hub is known only once it is loaded."""
    name = cfg.MODEL.TIMM.NAME
    if "timm" not in cfg.MODEL.BACKBONE.NAME or ":" in name or name == _usual_network():
        return
    import timm  # takes seconds

    if not timm.is_model(name) or ("." in name and name not in timm.list_pretrained(name)):
        raise UserError(f"MODEL.TIMM.NAME: timm has no network {name}")


@cache
def _usual_network() -> str:
    return default_config().MODEL.TIMM.NAME


def _points(grid: Grid) -> Iterator[dict[str, Any]]:
    for values in itertools.product(*grid.values()):
        yield dict(zip(grid, values, strict=True))


def _as_loaded(point: Mapping[str, Any], cfg: CfgNode) -> dict[str, Any]:
    """The values as the config reads them, so that 1, 1.0 and "1" name the same runs."""
    loaded = as_request(cfg)
    values = {key: loaded.get(key, str(value)) for key, value in point.items()}
    return {key: str(value) if isinstance(value, list) else value for key, value in values.items()}


def _folder_name(point: Mapping[str, Any]) -> str:
    parts = (f"{key.rsplit('.', 1)[-1].lower()}={value}".removeprefix("=") for key, value in point.items())
    name = re.sub(r"[^\w.=,+-]+|^\.", "_", ",".join(parts))
    return name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
