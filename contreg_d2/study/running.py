"""Carries a plan out: the search, then the reported runs, then the report."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from contreg_d2.data.dataset.catalog import require_registered
from contreg_d2.errors import UserError
from contreg_d2.modeling.weights.detectron2_files import ZOO_PREFIXES
from contreg_d2.modeling.weights.hub import is_hub_name
from contreg_d2.report.comparison import Arm, Comparison, Trial
from contreg_d2.runs.finished import Run
from contreg_d2.runs.output import locked
from contreg_d2.schema.keys import DATA_FOLDERS

from .executors import Executor
from .jobs import Job, registered_sets
from .plan import Plan, PlannedArm

logger = logging.getLogger(__name__)


def list_runs(plan: Plan) -> list[str]:
    """A line for each run, with its state and its folder, and a last one that counts them."""
    _require_files(plan)
    rows = [(job.state, job.folder) for job in plan.trials]
    for arm in plan.arms:
        rows += [(job.state, job.folder) for job in plan.reported_jobs(arm).values()] or [
            ("after search", arm.folder / f"seed{seed}") for seed in plan.study.seeds
        ]
    counts = ", ".join(f"{count} {state}" for state, count in Counter(state for state, _ in rows).items())
    return [*(f"{state:<13}{folder}" for state, folder in rows), f"{len(rows)} runs: {counts}"]


def train_all(plan: Plan, executor: Executor) -> int:
    """Train whatever has not finished, failed runs included. Returns how many runs failed."""
    requests = (candidate.request for arm in plan.arms for candidate in arm.candidates)
    if not all(request["DATASETS.PATH"] or registered_sets(request) for request in requests):
        raise UserError(f"{plan.study.path}: name the data by adding DATASETS.PATH FOLDER to the command")
    _require_files(plan)
    folder = plan.study.output_dir
    with locked(folder / "study.lock", f"{folder}: another call is running a study here"):
        failures = _execute("Search", plan, plan.trials, executor)
        # Seed by seed, so that a study that is cut short has whole pairs.
        arms = [plan.reported_jobs(arm) for arm in plan.arms]
        jobs = [by_seed[seed] for seed in plan.study.seeds for by_seed in arms if by_seed]
        return failures + _execute("Study", plan, jobs, executor)


def gather(plan: Plan) -> Comparison:
    """What is on disk for this plan. Folders of other configs are left out."""
    study = plan.study
    return Comparison(
        study.title, [_gather_arm(plan, arm) for arm in plan.arms], study.baseline, study.metric
    )


def _require_files(plan: Plan) -> None:
    """Refuse an arm that has runs left, and lacks what they would read. Weights on a hub are not checked."""
    for arm in plan.arms:
        # The reported runs of a search cannot be asked for before it is over.
        jobs = [job for candidate in arm.candidates for job in candidate.trials]
        if all(job.finished for job in jobs):
            jobs = list(plan.reported_jobs(arm).values())
        for request in (job.request for job in jobs if not job.finished):
            for key in filter(request.get, DATA_FOLDERS):
                if not Path(request[key]).is_dir():
                    raise UserError(f"{key} {request[key]}: no such folder")
            require_registered(registered_sets(request))
            source = request["MODEL.WEIGHTS"]
            # A bare word may mean something to a plug-in's detector.
            remote = is_hub_name(source) or source.startswith(ZOO_PREFIXES)
            if ("." in source or "/" in source) and not remote and not Path(source).exists():
                raise UserError(f"MODEL.WEIGHTS {source}: no such file")


def _execute(stage: str, plan: Plan, jobs: Sequence[Job], executor: Executor) -> int:
    waiting = [job for job in jobs if not job.finished]
    if not waiting:
        return 0
    logger.info(f"{stage}: {len(waiting)} of {len(jobs)} runs to train")
    for job in waiting:
        job.prepare(plan.data.splits(job.request))
    with closing(executor(waiting)) as outcomes:
        for count, (job, failure) in enumerate(outcomes, start=1):
            if failure:
                job.record_failure(failure)
            logger.info(
                f"[{count}/{len(waiting)}] {job.folder} {f'failed: {failure}' if failure else 'finished'}"
            )
    return sum(not job.finished for job in waiting)


def _gather_arm(plan: Plan, arm: PlannedArm) -> Arm:
    jobs, chosen = plan.reported_jobs(arm), plan.choice(arm)
    missing = {seed: _problem([job]) for seed, job in jobs.items() if not job.finished}
    trials = [
        Trial(
            c.settings,
            c.score(plan.study.metric),
            chosen=c is chosen,
            problem=_problem(c.trials),
            collapsed=any(Run(job.folder).summary.collapsed for job in c.trials if job.finished),
        )
        for c in arm.candidates
        if arm.searched
    ]
    return Arm(
        arm.name,
        {seed: Run(job.folder) for seed, job in jobs.items() if job.finished},
        arm.condition,
        missing if jobs else dict.fromkeys(plan.study.seeds, "its search has chosen no settings"),
        trials,
    )


def _problem(jobs: Sequence[Job]) -> str:
    failures = [f"failed: {job.failure}" for job in jobs if job.failure]
    return failures[0] if failures else "" if all(job.finished for job in jobs) else "not finished"
