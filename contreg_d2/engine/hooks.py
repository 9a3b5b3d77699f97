"""What happens between training steps, in the order in which the trainer calls it."""

import logging
import os
import sys
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils.events import JSONWriter, TensorboardXWriter
from tqdm import tqdm

from contreg_d2.runs.checkpoint import save_checkpoint
from contreg_d2.runs.folder import RunFolder

logger = logging.getLogger(__name__)

_LOG_PERIOD = 20
_COLLAPSE_RATIO = 10


class StatefulHook(HookBase):
    """`state` holds plain values, and goes into each checkpoint."""

    state: dict[str, Any]

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = state


class CollapseWatch(StatefulHook):
    """Warns when an embedding has shrunk so far that the continuity loss no longer acts on the detector."""

    def __init__(self) -> None:
        self.state = {"first": {}, "collapsed": []}

    def after_step(self) -> None:
        regularizer = self.trainer.wrapper.regularizer
        if regularizer is None or regularizer.settings.normalize:
            return
        for source in regularizer.sources:
            scale = self.trainer.storage.history(f"embedding_scale/{source}").latest()
            first = self.state["first"].setdefault(source, scale)
            if scale * _COLLAPSE_RATIO < first and source not in self.state["collapsed"]:
                self.state["collapsed"].append(source)
                logger.warning(
                    f"The embedding of {source} has collapsed, from a spread of {first:.2g} to {scale:.2g}"
                    ": its loss now teaches the detector little. "
                    "MODEL.CONTINUITY.PROJECTION and NORMALIZE can prevent that."
                )


class MetricLog(StatefulHook):
    """Writes metrics.json and TensorBoard's events."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._writers: list[Any] = []
        self.state = {"bytes": 0}

    def before_train(self) -> None:
        metrics = self._folder.metrics
        metrics.touch()
        # Steps after the last checkpoint are about to be taken again.
        os.truncate(metrics, min(self.state["bytes"], metrics.stat().st_size))
        events = str(self._folder.tensorboard)
        self._writers = [JSONWriter(str(metrics)), TensorboardXWriter(events, purge_step=self.trainer.done)]

    def after_step(self) -> None:
        done, schedule = self.trainer.done, self.trainer.schedule
        if (
            done == 1
            or done % _LOG_PERIOD == 0
            or done % schedule.validation_period == 0
            or self.trainer.finished
        ):
            for writer in self._writers:
                writer.write()
            self.state["bytes"] = self._folder.metrics.stat().st_size

    def after_train(self) -> None:
        for writer in self._writers:
            writer.close()


class ResumePoints(HookBase):
    def __init__(self, folder: RunFolder, validation: StatefulHook) -> None:
        self._folder, self._validation = folder, validation

    def after_step(self) -> None:
        trainer, solver = self.trainer, self.trainer.cfg.SOLVER
        if trainer.done % solver.CHECKPOINT_PERIOD == 0 or trainer.finished or trainer.interrupted:
            checkpoint = trainer.snapshot(self._validation.state["thresholds"], resumable=True)
            save_checkpoint(checkpoint, self._folder.checkpoint_path(trainer.done))
            self._folder.prune(keep=solver.KEEP_CHECKPOINTS)


class ProgressBar(HookBase):
    def __init__(self, done: int, length: int) -> None:
        # In a log file every update stays, so there they are rare.
        interval = 0.5 if sys.stderr.isatty() else 30
        self._bar = tqdm(
            desc="training",
            initial=done,
            total=length,
            unit="step",
            mininterval=interval,
            maxinterval=60,
            smoothing=0.02,
        )

    def after_step(self) -> None:
        self._bar.set_postfix(
            loss=f"{self.trainer.storage.history('total_loss').median(20):.3g}", refresh=False
        )
        self._bar.update()

    def after_train(self) -> None:
        self._bar.close()
