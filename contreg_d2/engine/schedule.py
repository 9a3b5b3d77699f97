"""How long a run lasts, when it validates, and its learning rate at each step."""

import math
from dataclasses import dataclass

from detectron2.config import CfgNode
from fvcore.common.param_scheduler import CosineParamScheduler, LinearParamScheduler

MOST_VALIDATIONS = 10
# Evaluating a piece costs about a third of training on it, so this keeps validation near a tenth of the run.
_TRAINED_PER_VALIDATED = 4
_VALIDATION_COST = 1 / 3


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
        return cls(
            epoch=epoch,
            length=length,
            warmup=min(iterations(solver.WARMUP_EPOCHS) or solver.WARMUP_ITERS, length // 2),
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
        # Detectron2's step scheduler refuses drops past the end, and its warm-up replaces the decay where
        # ours multiplies it. Stopped runs must go on at the rates that they began with.
        if self.shape == "WarmupMultiStepLR":
            factor = self.drop_factor ** sum(progress >= drop / self.length for drop in self.drops)
        else:
            decay = CosineParamScheduler if self.shape == "WarmupCosineLR" else LinearParamScheduler
            factor = decay(1, self.final_factor)(progress)
        return factor * LinearParamScheduler(self.warmup_factor, 1)(self.warmup_share(iteration, progress))
