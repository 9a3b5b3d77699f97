"""Validation during training, which chooses the best checkpoint and its thresholds."""

import logging
import tempfile
from pathlib import Path

import torch.distributed as dist
from detectron2.utils import comm

from contreg_d2.data.records import ImageRecord
from contreg_d2.inference.pipeline import Pipeline
from contreg_d2.runs.checkpoint import save_checkpoint
from contreg_d2.runs.folder import RunFolder
from contreg_d2.runtime.detections import Detections

from .hooks import StatefulHook
from .scoring import detect_split, score_split

logger = logging.getLogger(__name__)


class Validation(StatefulHook):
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
