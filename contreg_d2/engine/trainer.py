"""One training step, and the loop around it."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.engine import SimpleTrainer
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from torch import Tensor, nn
from torch.utils.data import DataLoader

from contreg_d2.data.records import Category
from contreg_d2.errors import UserError
from contreg_d2.modeling import ContinuityDetector
from contreg_d2.runs.checkpoint import Checkpoint

from .optimizer import WeightAverage, build_optimizer, clip_gradients
from .schedule import Schedule

_DIVERGED = "The last good checkpoint is kept. Try a lower SOLVER.BASE_LR, or SOLVER.CLIP_GRADIENTS."


class Trainer(SimpleTrainer):
    """A step depends on the weights, the optimiser, the seed and the iteration, and on nothing else.

    Attributes:
        done: the iterations completed.
        converged: set by a hook, to stop early.
        interrupted: true after the step in which any rank got Ctrl-C or SIGTERM.
    """

    def __init__(
        self,
        cfg: CfgNode,
        model: ContinuityDetector,
        loader: DataLoader,
        schedule: Schedule,
        categories: list[Category],
    ) -> None:
        self.device = next(model.parameters()).device
        shared = nn.parallel.DistributedDataParallel(model) if comm.get_world_size() > 1 else model
        super().__init__(shared, loader, build_optimizer(cfg, model))
        self.cfg, self.wrapper, self.schedule, self.categories = cfg, model, schedule, categories
        self.average = WeightAverage(model.detector, cfg.SOLVER.EMA_DECAY) if cfg.SOLVER.EMA_DECAY else None
        self.done, self.seconds = 0, 0.0
        self.converged = self.interrupted = self._signalled = False

    @property
    def finished(self) -> bool:
        return self.converged or self.done >= self.schedule.length

    @property
    def final_detector(self) -> nn.Module:
        """The detector to validate and to ship."""
        return self.average.detector if self.average else self.wrapper.detector

    def run(self) -> None:
        """`train`, but able to stop early, and without the traceback that it logs for every error."""
        self.start_iter, self.max_iter = self.done, self.schedule.length
        with EventStorage(self.done) as self.storage, self._catching_signals():
            try:
                self.before_train()
                while not (self.finished or self.interrupted):
                    self.iter = self.done
                    self.before_step()
                    self.run_step()
                    self.after_step()
                self.iter = self.done  # Detectron2's hooks know a complete run by `iter == max_iter`
            finally:
                self.after_train()

    def run_step(self) -> None:
        started = time.perf_counter()
        batch = next(self._data_loader_iter)
        waited = time.perf_counter() - started
        torch.manual_seed(
            int(np.random.SeedSequence([self.cfg.SEED, self.iter, comm.get_rank()]).generate_state(1)[0])
        )
        factor = self.schedule.rate_factor(self.iter)
        for group in self.optimizer.param_groups:
            group["lr"] = group["base_lr"] * factor
        if self.wrapper.regularizer is not None:
            self.wrapper.regularizer.progress = self.iter / self.schedule.length

        try:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=bool(self.cfg.SOLVER.AMP.ENABLED)):
                losses = self.model(batch)
        except FloatingPointError as error:  # Detectron2's proposal generator checks for itself
            raise UserError(f"training diverged at iteration {self.iter}: {error} {_DIVERGED}") from error
        self.optimizer.zero_grad()
        torch.autograd.backward([*losses.values()])
        self._record(losses)
        clip_gradients(self.wrapper, self.cfg.SOLVER.CLIP_GRADIENTS)
        self.optimizer.step()
        if self.average:
            self.average.update(self.iter)

        self.done += 1
        self.seconds += time.perf_counter() - started
        self.storage.put_scalar("data_time", waited)
        epoch, rate = self.done / self.schedule.epoch, self.cfg.SOLVER.BASE_LR * factor
        self.storage.put_scalars(epoch=epoch, lr=rate, smoothing_hint=False)

    def _record(self, losses: dict[str, Tensor]) -> None:
        """Log the means over the ranks. The stop request rides along, so one transfer serves a step."""
        scales = getattr(self.wrapper.regularizer, "embedding_scales", {})
        scalars = losses | {f"embedding_scale/{source}": scale for source, scale in scales.items()}
        signalled = torch.full((), float(self._signalled), device=self.device)
        stacked = torch.stack([*(value.detach().float() for value in scalars.values()), signalled])
        if comm.get_world_size() > 1:
            dist.all_reduce(stacked)
        *means, stop = (stacked / comm.get_world_size()).tolist()
        values = dict(zip(scalars, means, strict=True))
        if bad := [name for name in losses if not math.isfinite(values[name])]:
            raise UserError(
                f"training diverged at iteration {self.iter}: {bad[0]} is {values[bad[0]]}. {_DIVERGED}"
            )
        self.storage.put_scalars(total_loss=sum(values[name] for name in losses), **values)
        self.interrupted = stop > 0

    def snapshot(self, thresholds: tuple[float | None, float | None], *, resumable: bool) -> Checkpoint:
        regularizer, weights = self.wrapper.regularizer, self.wrapper.detector.state_dict()
        if bad := [name for name, tensor in weights.items() if not tensor.isfinite().all()]:
            raise UserError(
                f"training diverged at iteration {self.iter}: {bad[0]} is not finite. {_DIVERGED}"
            )
        training: dict[str, Any] = {}
        if resumable:
            # Without an average these are the very tensors of the model, and are stored once.
            progress = {"done": self.done, "seconds": self.seconds, "converged": self.converged}
            training = self.state_dict() | progress | {"weights": weights}
        return Checkpoint(
            self.cfg,
            self.categories,
            self.final_detector.state_dict(),
            *thresholds,
            regularizer=regularizer.state_dict() if regularizer is not None else {},
            training=training,
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.training
        self.final_detector.load_state_dict(checkpoint.detector)
        self.wrapper.detector.load_state_dict(state["weights"])
        if self.wrapper.regularizer is not None:
            self.wrapper.regularizer.load_state_dict(checkpoint.regularizer)
        self.load_state_dict(state)
        self.done, self.seconds, self.converged = state["done"], state["seconds"], state["converged"]

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def request_stop(number: int, frame: Any) -> None:
            self._signalled = True

        numbers = (
            (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        )
        previous = {number: signal.signal(number, request_stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
