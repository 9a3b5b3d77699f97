"""One training step, and the loop around it."""

import math
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.engine import TrainerBase
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from torch import Tensor, nn

from contreg_d2.data.records import Category
from contreg_d2.errors import UserError
from contreg_d2.modeling import ContinuityDetector
from contreg_d2.modeling.devices import training_dtype
from contreg_d2.runs.checkpoint import Checkpoint
from contreg_d2.runtime.imaging.frames import FrameSummary

from .optimizer import Updates
from .processes import on_stop_signal
from .schedule import Clock, Schedule

LOG_PERIOD = 20


class Trainer(TrainerBase):
    """Detectron2's loop with hooks, made to stop and resume exactly.

    A step depends on the weights, the optimiser, the seed and the progress, and on nothing else.

    Args:
        loader: this rank's batches, from the first step that is still to take.
        clock: the one that `loader` follows, under a time budget.

    Attributes:
        model: what a step calls: `wrapper`, inside DistributedDataParallel if there are several ranks.
        converged: set by a hook, to stop early.
        interrupted: true after the step in which any rank was told to stop.
        seconds: the time of all steps and surveys, without validation.
        frames: the summary of the training images that goes into each checkpoint.
        reads_every_step: whether `storage` gets each loss at once. If not, it gets them when `log_due`.
    """

    def __init__(
        self,
        cfg: CfgNode,
        model: ContinuityDetector,
        loader: Iterable[list[dict[str, Any]]],
        schedule: Schedule,
        categories: list[Category],
        clock: Clock | None = None,
    ) -> None:
        super().__init__()
        self.cfg, self.wrapper, self.schedule, self.categories = cfg, model.train(), schedule, categories
        self.device = next(model.parameters()).device
        self.model = nn.parallel.DistributedDataParallel(model) if comm.get_world_size() > 1 else model
        self.data_loader, self.clock = loader, clock or Clock(schedule)
        self.dtype = training_dtype(self.device) if cfg.SOLVER.AMP.ENABLED else torch.float32
        self._updates, self._losses = Updates(cfg, model, self.dtype, schedule.length), LossLog()
        self.optimizer, self.average = self._updates.optimizer, self._updates.average
        self.frames: FrameSummary | None = None
        self.reads_every_step = self.device.type == "cpu"
        self.converged = self.interrupted = self._signalled = False
        self.seconds, self._step_ended = 0.0, time.perf_counter()
        self._batches, self._extras = _lazily(loader), _lazily(())
        if self.average:
            model.learn_from(self.average.detector)

    @property
    def done(self) -> int:
        """The steps taken."""
        return self.clock.done

    @property
    def progress(self) -> float:
        """The share of the run that is over, from 0 to 1."""
        return self.clock.progress

    @property
    def finished(self) -> bool:
        """Whether the schedule is over, or a hook has stopped the run early."""
        return self.converged or self.done >= self.clock.length

    @property
    def validation_due(self) -> bool:
        """Whether the step just taken is followed by a validation."""
        return self.clock.validation_due or self.finished

    @property
    def log_due(self) -> bool:
        """Whether the step just taken is written to the run's metrics."""
        return self.done == 1 or self.done % LOG_PERIOD == 0 or self.validation_due

    @property
    def checkpoint_due(self) -> bool:
        """Whether the step just taken is followed by a point to resume from."""
        return self.done % self.cfg.SOLVER.CHECKPOINT_PERIOD == 0 or self.finished or self.interrupted

    @property
    def final_detector(self) -> nn.Module:
        """The detector to validate and to ship."""
        return self.average.detector if self.average else self.wrapper.detector

    def run(self) -> None:
        """`train`, but able to stop early, and without the traceback that it logs for every error."""
        self.iter = self.start_iter = self.done
        self.max_iter = self.clock.length
        with (
            EventStorage(self.done) as self.storage,
            on_stop_signal(self._request_stop),
            closing(self._batches),
        ):
            try:
                self.before_train()
                self._step_ended = time.perf_counter()
                while not (self.finished or self.interrupted):
                    self.before_step()
                    self.run_step()
                    self.after_step()
                    self.iter = self.done
            except FloatingPointError as error:  # Detectron2's proposal generator checks for itself
                raise Diverged(self.iter, str(error).rstrip(".")) from error
            finally:
                self._extras.close()
                self.after_train()

    def add_to_batches(self, loader: Iterable[list[dict[str, Any]]] | None) -> None:
        """From the next step on, each batch is joined by one of `loader`, in place of any earlier one's."""
        self._extras.close()
        self._extras = _lazily(() if loader is None else loader)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For rare work between steps. It uses up the time budget, but says nothing of a step's time."""
        started = time.perf_counter()
        yield
        seconds = comm.all_gather(time.perf_counter() - started)[0]
        self.clock.spent += seconds
        self.seconds += seconds
        self._step_ended += seconds

    def run_step(self) -> None:
        """Learn from one batch, then agree with the other ranks on the time and on stopping."""
        started = time.perf_counter()
        batch = [*next(self._batches), *next(self._extras, ())]
        waited = time.perf_counter() - started
        seeds = np.random.SeedSequence([self.cfg.SEED, self.iter, comm.get_rank()])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        regularizer, factor = self.wrapper.regularizer, self.schedule.rate_factor(self.iter, self.progress)
        if regularizer is not None:
            regularizer.progress = self.progress
        with nullcontext() if self.dtype == torch.float32 else torch.autocast(self.device.type, self.dtype):
            losses = self.model(batch)
        self._updates.learn(losses.values(), factor, self.schedule.warmup_share(self.iter, self.progress))
        scales = getattr(regularizer, "embedding_scales", {})
        self._losses.add(self.iter, losses, {f"embedding_scale/{name}": s for name, s in scales.items()})

        self._keep_time(started)
        if self.reads_every_step or self.log_due or self.checkpoint_due or self.iter == self.start_iter:
            self._losses.flush(self.storage)
        self.storage.put_scalar("data_time", waited)
        epoch, rate = self.done / self.schedule.epoch, self.cfg.SOLVER.BASE_LR * factor
        self.storage.put_scalars(epoch=epoch, lr=rate, smoothing_hint=False)

    def snapshot(self, thresholds: tuple[float | None, float | None], *, resumable: bool) -> Checkpoint:
        """The run as it stands.

        Args:
            thresholds: the confidences of the best F1 and of the wanted recall on validation.
            resumable: whether to add what `restore` needs.
        """
        regularizer, weights = self.wrapper.regularizer, self.wrapper.detector.state_dict()
        if bad := [name for name, tensor in weights.items() if not tensor.isfinite().all()]:
            raise Diverged(self.iter, f"{bad[0]} is not finite")
        return Checkpoint(
            self.cfg,
            self.categories,
            self.final_detector.state_dict(),
            *thresholds,
            regularizer=regularizer.state_dict() if regularizer is not None else {},
            # Without an average these are the very tensors of the model, and are stored once.
            training=self.state_dict() | {"weights": weights} if resumable else {},
            frames=self.frames,
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        """Go back to a resumable `snapshot`. The hooks must be registered first."""
        self.final_detector.load_state_dict(checkpoint.detector)
        self.wrapper.detector.load_state_dict(checkpoint.training["weights"])
        if self.wrapper.regularizer is not None:
            self.wrapper.regularizer.load_state_dict(checkpoint.regularizer)
        self.load_state_dict(checkpoint.training)

    def state_dict(self) -> dict[str, Any]:
        """The state of the hooks, the optimiser and the clock."""
        spent = self.clock.spent + time.perf_counter() - self._step_ended  # with this step's validation
        clock = self.clock.state_dict() | {"spent": spent}
        own = {"done": self.done, "seconds": self.seconds, "converged": self.converged, "clock": clock}
        return super().state_dict() | self._updates.state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up `state_dict`'s values."""
        super().load_state_dict(state)
        self._updates.load_state_dict(state)
        self.clock.load_state_dict(state["clock"])
        self.seconds, self.converged = state["seconds"], state["converged"]

    def _keep_time(self, started: float) -> None:
        now = time.perf_counter()
        # Detectron2 gathers through the CPU, so no rank waits for its device. The first rank's times count.
        reports = comm.all_gather((self._signalled, now - started, started - self._step_ended))
        self.interrupted = any(signalled for signalled, *_ in reports)
        self.clock.advance(*reports[0][1:])
        self.max_iter, self._step_ended = self.clock.length, now
        self.seconds += now - started

    def _request_stop(self) -> None:
        self._signalled = True


def _lazily(loader: Iterable[Any]) -> Generator[Any, None, None]:
    """Workers read ahead, so they start at the first step, once a resumed run's clock is restored."""
    yield from loader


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
