"""How long a run lasts, when it validates, and its learning rate at each step."""

import math
from dataclasses import dataclass

from detectron2.config import CfgNode

_VALIDATIONS = 10
# Evaluating a piece costs about a third of training on it, so this keeps validation near a tenth of the run.
_TRAINED_PER_VALIDATED = 4


@dataclass(frozen=True)
class Schedule:
    """All in iterations."""

    epoch: float
    length: int
    warmup: int
    drops: list[int]
    validation_period: int
    patience: int  # 0: never stop early
    shape: str
    warmup_factor: float
    final_factor: float
    drop_factor: float

    @classmethod
    def from_config(cls, cfg: CfgNode, samples_per_epoch: int, validation_pieces: int) -> "Schedule":
        solver = cfg.SOLVER
        epoch = samples_per_epoch / solver.IMS_PER_BATCH

        def iterations(epochs: float) -> int:
            return math.ceil(epochs * epoch - 1e-9)

        length = solver.MAX_ITER or max(solver.MIN_ITER, iterations(solver.EPOCHS))
        affordable = length * solver.IMS_PER_BATCH // (_TRAINED_PER_VALIDATED * validation_pieces)
        validations = min(max(affordable, 1), _VALIDATIONS)
        return cls(
            epoch=epoch,
            length=length,
            warmup=min(iterations(solver.WARMUP_EPOCHS) or solver.WARMUP_ITERS, length // 2),
            drops=[*solver.STEPS, *map(iterations, solver.STEP_EPOCHS)],
            validation_period=cfg.TEST.EVAL_PERIOD
            or iterations(cfg.TEST.EVAL_EPOCHS)
            or math.ceil(length / validations),
            patience=iterations(solver.PATIENCE_EPOCHS),
            shape=solver.LR_SCHEDULER_NAME,
            warmup_factor=solver.WARMUP_FACTOR,
            final_factor=solver.FINAL_LR_FACTOR,
            drop_factor=solver.GAMMA,
        )

    def rate_factor(self, iteration: int) -> float:
        progress = iteration / self.length
        if self.shape == "WarmupMultiStepLR":
            factor = self.drop_factor ** sum(iteration >= drop for drop in self.drops)
        else:
            left = (1 + math.cos(math.pi * progress)) / 2 if self.shape == "WarmupCosineLR" else 1 - progress
            factor = self.final_factor + (1 - self.final_factor) * left
        if iteration < self.warmup:
            factor *= self.warmup_factor + (1 - self.warmup_factor) * iteration / self.warmup
        return factor
