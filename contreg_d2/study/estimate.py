"""How long a study's remaining runs will take, from a few steps of each detector on this machine."""

import json
import logging
from collections import Counter
from collections.abc import Callable
from tempfile import TemporaryDirectory

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from tqdm import tqdm

from contreg_d2.config.datasets import load_data
from contreg_d2.config.resolve import resolve
from contreg_d2.continuity.registry import METHOD_REGISTRY, TaughtMethod
from contreg_d2.data.dataset.splits import train_subset
from contreg_d2.data.records import Dataset
from contreg_d2.engine.building import build_schedule, build_trainer, own_checkpoint
from contreg_d2.engine.forecast import Forecast
from contreg_d2.engine.loader import extra_batch_size
from contreg_d2.engine.schedule import Clock
from contreg_d2.errors import UserError
from contreg_d2.inference.pipeline import Pipeline
from contreg_d2.modeling.devices import mixed_precision_pays, resolve_device
from contreg_d2.schema.keys import needs_boxes
from contreg_d2.schema.values import with_values

from .jobs import Request, as_config
from .plan import Plan

_TIMED_STEPS, _TIMED_SECONDS = 8, 1  # whichever is over first
_TIMED_IMAGES = 32
_FIXED_SECONDS = 10  # of each run: starting Python, and writing the report
_SETS_THE_PACE = ("MODEL.", "INPUT.", "DATASETS.", "DATALOADER.", "SOLVER.IMS", "SOLVER.AMP", "SOLVER.OPTIM")
_FRACTION, _METHOD = "DATASETS.TRAIN_FRACTION", "MODEL.CONTINUITY.METHOD"


def time_estimate(plan: Plan) -> str:
    """A sentence on the time of the runs that have not finished."""
    if not (requests := _requests_left(plan)):
        return "No run is left."
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)  # each run will say these things for itself
    try:
        timer = Timer()
        counts = tqdm(
            Counter(map(_timed_part, requests)).items(), "timing", leave=False, delay=2, disable=None
        )
        seconds = sum(count * timer.seconds(json.loads(request)) for request, count in counts)
    except UserError as error:
        return f"The time cannot be estimated: {error}"
    finally:
        logging.disable(before)
    early = ", or less if they stop early" if any(each["SOLVER.PATIENCE_EPOCHS"] for each in requests) else ""
    return (
        f"One after another on this machine, the runs that are left will take about {_span(seconds)}{early}."
    )


def _requests_left(plan: Plan) -> list[Request]:
    requests = []
    for arm in plan.arms:
        jobs = [job for candidate in arm.candidates for job in candidate.trials]
        reported = plan.reported_jobs(arm).values()
        requests += [job.request for job in (*jobs, *reported) if not job.finished]
        if not reported:  # its search is not over
            requests += [arm.candidates[0].request] * len(plan.study.seeds)
    return requests


def _timed_part(request: Request) -> str:
    """The request without what hardly changes its time: seed, fold, and a regulariser with no second pass."""
    method = METHOD_REGISTRY.get(request[_METHOD])
    kept = ["DETECTOR", *(["METHOD", "SOURCES"] if method and issubclass(method, TaughtMethod) else [])]
    return _keys(
        request,
        lambda key: (
            key not in ("SEED", "DATASETS.FOLD")
            and (not key.startswith("MODEL.CONTINUITY.") or key.rpartition(".")[2] in kept)
        ),
    )


def _keys(request: Request, wanted: Callable[[str], bool]) -> str:
    return json.dumps({key: value for key, value in request.items() if wanted(key)}, sort_keys=True)


def _span(seconds: float) -> str:
    units = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}
    unit = next((name for name, size in units.items() if seconds >= 2 * size), "seconds")
    return f"{float(f'{seconds / units[unit]:.2g}'):,g} {unit}"


class Timer:
    """Reads each data set once, and times each detector once."""

    def __init__(self) -> None:
        self._data: dict[str, Dataset] = {}
        self.paces: dict[str, Clock] = {}

    def seconds(self, request: Request) -> float:
        """About how long a run takes with its scoring, but without fitting any surface model."""
        cfg = as_config(request)
        if not needs_boxes(cfg):
            raise UserError("the surface model alone has no steps to time")
        budget = 60 * cfg.SOLVER.MAX_MINUTES
        if budget and not cfg.SOLVER.MAX_ITER:
            return _FIXED_SECONDS + budget
        source = _keys(request, lambda key: key.startswith("DATASETS.") and key != _FRACTION)
        if source not in self._data:
            self._data[source] = load_data(cfg, None, quiet=True)
        dataset = self._data[source]
        # Random weights take as long as trained ones, and need no download.
        untrained = {"MODEL.WEIGHTS": "", "MODEL.TIMM.PRETRAINED": False, "SOLVER.MAX_MINUTES": 0}
        start = own_checkpoint(cfg.MODEL.WEIGHTS)
        cfg = resolve(with_values(cfg, untrained), dataset, None, start.cfg if start else None)
        pipeline = Pipeline.from_config(cfg, dataset.categories)
        detector = _keys(request, lambda key: key.startswith(_SETS_THE_PACE) and key != _FRACTION)
        if detector not in self.paces:
            self.paces[detector] = _timed_clock(cfg, dataset, pipeline)
        pace = self.paces[detector]

        records = train_subset(dataset.splits["train"], cfg.DATASETS.TRAIN_FRACTION, cfg.SEED)
        clock = Clock(build_schedule(cfg, dataset, records, pipeline))
        clock.step_seconds, clock.validation_seconds = pace.step_seconds, pace.validation_seconds
        if surveys := cfg.TEACHER.SURVEYS:
            clock.step_seconds *= 1 + (1 - surveys[0]) * extra_batch_size(cfg) / cfg.SOLVER.IMS_PER_BATCH
        return _FIXED_SECONDS + min(clock.seconds_left, budget or clock.seconds_left)


def _timed_clock(cfg: CfgNode, dataset: Dataset, pipeline: Pipeline) -> Clock:
    """A trainer's clock, after a sample of validation and a few real steps."""
    records, amp = dataset.splits["train"], cfg.SOLVER.AMP.ENABLED
    with TemporaryDirectory() as folder:
        changes = {
            "OUTPUT_DIR": folder,
            "SOLVER.MAX_ITER": 1000,
            "TEST.EVAL_PERIOD": 1000,
            "SOLVER.BASE_LR": 1e-9,
        }
        if amp is None:
            changes["SOLVER.AMP.ENABLED"] = mixed_precision_pays(resolve_device(cfg.MODEL.DEVICE))
        few = train_subset(records, min(_TIMED_IMAGES / len(records), 1), 0)
        trainer = build_trainer(with_values(cfg, changes), dataset, few, pipeline, None)
        trainer.register_hooks([Forecast(pipeline, dataset.splits["val"]), _StopOnceTimed()])
        trainer.run()
    if trainer.interrupted:
        raise KeyboardInterrupt
    return trainer.clock


class _StopOnceTimed(HookBase):
    def after_step(self) -> None:
        steps, seconds = self.trainer.clock.timed_steps, self.trainer.clock.step_seconds
        self.trainer.converged = steps >= _TIMED_STEPS or steps * seconds > _TIMED_SECONDS
