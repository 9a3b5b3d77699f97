"""Brings the losses from the device into Detectron2's storage, and notices when a run diverges."""

import math

import torch
import torch.distributed as dist
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from torch import Tensor

from contreg_d2.errors import UserError


class Diverged(UserError):
    """A loss or a weight is no longer finite."""

    def __init__(self, iteration: int, cause: str) -> None:
        super().__init__(
            f"training diverged at iteration {iteration}: {cause}. "
            "Try a lower SOLVER.BASE_LR, or SOLVER.CLIP_GRADIENTS."
        )


class LossLog:
    """Keeps the steps' scalars on their device until `flush`, since reading one makes the CPU wait for it."""

    def __init__(self) -> None:
        self._steps: list[tuple[int, list[str], list[str]]] = []
        self._values: list[Tensor] = []

    def add(self, iteration: int, losses: dict[str, Tensor], others: dict[str, Tensor]) -> None:
        """Note a step's `losses`, and `others` that are logged but not part of the total."""
        self._steps.append((iteration, [*losses], [*others]))
        self._values.append(torch.stack([value.detach().float() for value in (losses | others).values()]))

    def flush(self, storage: EventStorage) -> None:
        """Log the means over the ranks, each under its own iteration. All ranks must call this together."""
        steps, joined = self._steps, torch.cat(self._values)
        self._steps, self._values = [], []
        if comm.get_world_size() > 1:
            dist.all_reduce(joined)
        means = iter((joined / comm.get_world_size()).tolist())
        for iteration, losses, others in steps:
            values = {name: next(means) for name in (*losses, *others)}
            if bad := [name for name in losses if not math.isfinite(values[name])]:
                raise Diverged(iteration, f"{bad[0]} is {values[bad[0]]}")
            storage.iter = iteration
            storage.put_scalars(total_loss=sum(values[name] for name in losses), **values)
