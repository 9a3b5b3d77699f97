"""What happens between training steps, in the order in which the trainer calls it."""

import logging
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch.distributed as dist
from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import JSONWriter, TensorboardXWriter
from tqdm import tqdm

from contreg_d2.checkpoint import save_checkpoint
from contreg_d2.data.records import ImageRecord
from contreg_d2.inference.detections import Detections
from contreg_d2.inference.pipeline import Pipeline

from .run_folder import RunFolder
from .scoring import detect_split, score_split

logger = logging.getLogger(__name__)

_LOG_PERIOD = 20
_COLLAPSE_RATIO = 10


class _StatefulHook(HookBase):
    """`state` holds plain values, and goes into each checkpoint."""

    state: dict[str, Any]

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = state


class Validation(_StatefulHook):
    """Keeps the model of the best validation AP, and stops a run that has ceased to improve."""

    def __init__(self, folder: RunFolder, pipeline: Pipeline, records: list[ImageRecord]) -> None:
        self._folder, self._pipeline, self._records = folder, pipeline, records
        self.state = {"best_ap": -1.0, "best_at": 0, "thresholds": (None, None)}
        self.best_found: list[Detections] | None = None  # spares the final evaluation a pass over val

    def after_step(self) -> None:
        trainer, state = self.trainer, self.state
        if trainer.done % trainer.schedule.validation_period and not trainer.finished:
            return
        if comm.get_world_size() > 1:
            # Batch-norm statistics drift apart between ranks, and the first rank's are the ones saved.
            for buffer in trainer.final_detector.buffers():
                dist.broadcast(buffer, src=0)
        found = detect_split(trainer.final_detector, self._pipeline, self._records, trainer.cfg.TEST.AMP)
        with tempfile.TemporaryDirectory() as scratch:
            figures, matches = score_split(found, self._pipeline, self._records, Path(scratch))
        state["thresholds"] = (
            matches.best_f1_confidence(),
            matches.confidence_for_recall(trainer.cfg.TEST.TARGET_RECALL),
        )
        trainer.storage.put_scalars(
            **{f"val/{name}": figures[name] for name in ("AP", "AP50")}, smoothing_hint=False
        )
        improved = figures["AP"] > state["best_ap"]
        logger.info(
            f"Iteration {trainer.done} (epoch {trainer.done / trainer.schedule.epoch:.1f}): "
            f"val AP {figures['AP']:.1f}, AP50 {figures['AP50']:.1f}{', the best so far' if improved else ''}"
        )
        if improved:
            state.update(best_ap=figures["AP"], best_at=trainer.done)
            self.best_found = found
            if comm.is_main_process():
                save_checkpoint(trainer.snapshot(state["thresholds"], resumable=False), self._folder.best)
        elif 0 < trainer.schedule.patience <= trainer.done - state["best_at"]:
            logger.info(f"Stopping early: no gain since iteration {state['best_at']}.")
            trainer.converged = True


class CollapseWatch(_StatefulHook):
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


class MetricLog(_StatefulHook):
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
        events = str(self._folder.path / "tensorboard")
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
    def __init__(self, folder: RunFolder, validation: Validation) -> None:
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
