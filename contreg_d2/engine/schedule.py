"""How long a run lasts, when it validates, its learning rate, and how all that fits into a time budget."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from detectron2.config import CfgNode
from fvcore.common.param_scheduler import CosineParamScheduler, LinearParamScheduler

logger = logging.getLogger(__name__)

MOST_VALIDATIONS = 10
# Evaluating a piece costs about a third of training on it, so this keeps validation near a tenth of the run.
_TRAINED_PER_VALIDATED = 4
_VALIDATION_COST = 1 / 3
_AVERAGED_STEPS = 30
_TRAINING_PER_VALIDATION = 9  # in time
_STORED = ("done", "length", "progress", "spent", "step_seconds", "validation_seconds", "validated_at")


@dataclass(frozen=True)
class Schedule:
    """A run's plan, in iterations. Under a time budget, `Clock` stretches or squeezes it.

    Attributes:
        epoch: the iterations of one pass over the data.
        drops: where WarmupMultiStepLR multiplies the rate by `drop_factor`.
        patience: how long validation may fail to improve. With 0 the run never stops early.
        shape: SOLVER.LR_SCHEDULER_NAME.
        warmup_factor, final_factor: the first and the last rate, as shares of the base rate.
        seconds: the time budget, or 0.
        capped: whether `length` also holds under a time budget.
        own_period: whether the user chose `validation_period`.
        validation_cost: a first guess at the time of one validation, in iterations.
        test_cost: the time of the final scoring, of the test split and the good parts, in validations.
        warmup_method: SOLVER.WARMUP_METHOD, for a warm-up exactly as Detectron2's. Otherwise empty.
    """

    epoch: float
    length: int
    warmup: int
    drops: list[int]
    validation_period: int
    patience: int
    shape: str
    warmup_factor: float
    final_factor: float
    drop_factor: float
    seconds: float = 0.0
    capped: bool = False
    own_period: bool = False
    validation_cost: float = 0.0
    test_cost: float = 0.0
    warmup_method: str = ""

    @classmethod
    def from_config(
        cls, cfg: CfgNode, samples_per_epoch: int, validation_pieces: int, test_pieces: int = 0
    ) -> "Schedule":
        """The schedule of a config. A piece is as much of an image as one training sample shows."""
        solver = cfg.SOLVER
        epoch = samples_per_epoch / solver.IMS_PER_BATCH

        def iterations(epochs: float) -> int:
            return math.ceil(epochs * epoch - 1e-9)

        length = solver.MAX_ITER or max(solver.MIN_ITER, iterations(solver.EPOCHS))
        affordable = length * solver.IMS_PER_BATCH // (_TRAINED_PER_VALIDATED * validation_pieces)
        period = cfg.TEST.EVAL_PERIOD or iterations(cfg.TEST.EVAL_EPOCHS)
        # A time budget could squeeze Detectron2's warm-up, which is a share of the run, into a few steps.
        method = solver.WARMUP_METHOD if cfg.DETECTRON2_RECIPE and not solver.MAX_MINUTES else ""
        if solver.LR_SCHEDULER_NAME == "WarmupMultiStepLR" and max(solver.STEPS, default=0) > length:
            logger.warning(f"SOLVER.STEPS has drops of the rate past the run's {length} iterations.")
        return cls(
            epoch=epoch,
            length=length,
            warmup=min(
                iterations(solver.WARMUP_EPOCHS) or solver.WARMUP_ITERS, length // (1 if method else 2)
            ),
            drops=[*solver.STEPS, *map(iterations, solver.STEP_EPOCHS)],
            validation_period=period or math.ceil(length / min(max(affordable, 1), MOST_VALIDATIONS)),
            patience=iterations(solver.PATIENCE_EPOCHS),
            shape=solver.LR_SCHEDULER_NAME,
            warmup_factor=solver.WARMUP_FACTOR,
            final_factor=solver.FINAL_LR_FACTOR,
            drop_factor=solver.GAMMA,
            seconds=60 * solver.MAX_MINUTES,
            capped=bool(solver.MAX_ITER),
            own_period=bool(period),
            validation_cost=_VALIDATION_COST * validation_pieces / solver.IMS_PER_BATCH,
            test_cost=test_pieces / validation_pieces,
            warmup_method=method,
        )

    def warmup_share(self, iteration: int, progress: float) -> float:
        """How much of the warm-up is over, from 0 to 1. It never takes more than half of a run."""
        return min(max(iteration / self.warmup, 2 * progress), 1) if self.warmup else 1

    def rate_factor(self, iteration: int, progress: float | None = None) -> float:
        """The learning rate as a share of the base rate.

        Args:
            progress: the share of the run that is over, where that is not `iteration / length`.
        """
        progress = iteration / self.length if progress is None else progress
        if not self.warmup_method:
            warmup = LinearParamScheduler(self.warmup_factor, 1)(self.warmup_share(iteration, progress))
            return self._decay(progress) * warmup
        if iteration >= self.warmup:
            return self._decay(progress)
        end = self._decay(self.warmup / self.length) if self.warmup_method == "linear" else self.warmup_factor
        return LinearParamScheduler(self.warmup_factor, end)(iteration / self.warmup)

    def _decay(self, progress: float) -> float:
        if self.shape == "WarmupMultiStepLR":  # Detectron2's own refuses drops past the end
            return self.drop_factor ** sum(progress >= drop / self.length for drop in self.drops)
        decay = CosineParamScheduler if self.shape == "WarmupCosineLR" else LinearParamScheduler
        return decay(1, self.final_factor)(progress)


class Clock:
    """Counts a run's steps and, under a time budget, plans its length anew after each of them.

    It reads no time itself, so ranks that are told the same times agree.

    Attributes:
        done: the steps taken.
        length: the steps of the whole run, as far as can be told.
        progress: the share of the run that is over. It never falls, even when `length` rises.
        spent: the seconds used, by steps, validations and checkpoints, over all resumes.
        validation_due: whether the step just taken is followed by a validation.
        timed_steps: the steps that `step_seconds` was measured on, since the last resume.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.done, self.length, self.progress = 0, schedule.length, 0.0
        self.spent = self.step_seconds = self.validation_seconds = 0.0
        self.validated_at, self.validation_due = 0, False
        self.timed_steps = -1  # a process's first step loads kernels and starts workers

    @property
    def even_length(self) -> float:
        """The length of a run of equal steps that would have come as far."""
        return self.done / self.progress if self.progress else self.length

    @property
    def seconds_left(self) -> float:
        """About how long the remaining steps, validations and the final scoring will take."""
        steps = self.length - self.done
        return steps * self.step_seconds + self._scoring_seconds(steps)

    def advance(self, step_seconds: float, hook_seconds: float) -> None:
        """Count a step, which took `step_seconds` and came after `hook_seconds` of other work."""
        self.done += 1
        self.spent += step_seconds + hook_seconds
        if self.validation_due:
            self.validation_seconds = hook_seconds
        else:
            step_seconds += hook_seconds
        self.timed_steps += 1
        if self.timed_steps:
            self.step_seconds += (step_seconds - self.step_seconds) / min(self.timed_steps, _AVERAGED_STEPS)

        if self.schedule.seconds:
            self._fit_into_budget()
        else:
            self.progress = self.done / self.length
        self.validation_due = self.done >= self.length or self._period_is_over()
        if self.validation_due:
            self.validated_at = self.done

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs, in plain numbers."""
        return {name: getattr(self, name) for name in _STORED}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up `state_dict`'s values. Without a time budget, `done` alone is enough."""
        vars(self).update({"progress": state["done"] / self.length} | state)

    def _fit_into_budget(self) -> None:
        schedule, left = self.schedule, self.schedule.seconds - self.spent
        if not self.step_seconds:  # nothing to plan by yet
            steps = max(self.length - self.done, 1) if left > 0 else 0
        else:
            # The count of validations follows from the steps, and the other way round.
            steps = max(int(left / self.step_seconds), 0)
            self.length = self.done + steps
            training_share = 1 / (1 + self._validation_cost() / self.step_seconds / self._period())
            steps = max(int((left - self._scoring_seconds(steps * training_share)) / self.step_seconds), 0)
        if schedule.capped:
            steps = min(steps, schedule.length - self.done)
        self.length = self.done + steps
        self.progress += (1 - self.progress) / (steps + 1)

    def _validation_cost(self) -> float:
        return self.validation_seconds or self.schedule.validation_cost * self.step_seconds

    def _scoring_seconds(self, steps: float) -> float:
        """Of the validations within the next `steps`, the one after them, and the test split."""
        on_the_way = max(int((self.done - self.validated_at + steps) / self._period() - 0.5), 0)
        return (on_the_way + 1 + self.schedule.test_cost) * self._validation_cost()

    def _period(self) -> float:
        if self._has_fixed_period():
            return self.schedule.validation_period
        affordable = _TRAINING_PER_VALIDATION * self._validation_cost() / self.step_seconds
        if not self.validation_seconds and affordable < 1.5 * self.length:
            # The time to keep for the last validation is only a guess until one has been measured.
            affordable = min(affordable, self.length / 2)
        return max(affordable, self.length / MOST_VALIDATIONS, 1)

    def _period_is_over(self) -> bool:
        if self._has_fixed_period():
            return self.done % self.schedule.validation_period == 0
        if not self.step_seconds:
            return False
        return (
            self.done - self.validated_at >= self._period() and self.length - self.done >= self._period() / 2
        )

    def _has_fixed_period(self) -> bool:
        return self.schedule.own_period or not self.schedule.seconds
