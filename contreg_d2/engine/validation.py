"""Validation during training, which chooses the best checkpoint, its thresholds and its acceptance rule."""

import logging
from dataclasses import replace

from detectron2.utils import comm

from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.evaluation.bootstrap import image_groups
from contreg_d2.evaluation.calibration import RuleSettings, calibrate_rule, choose_rule, require_images
from contreg_d2.evaluation.parts import Prediction
from contreg_d2.evaluation.splits import MatchedSplit, Thresholds
from contreg_d2.inference.pipeline import Pipeline
from contreg_d2.runs.checkpoint import Checkpoint, save_checkpoint
from contreg_d2.runs.folder import RunFolder
from contreg_d2.runtime.acceptance import AcceptanceRule
from contreg_d2.runtime.detections import Detections
from contreg_d2.scoring.scorer import detect_split

from .hooks import StatefulHook
from .processes import share_buffers

logger = logging.getLogger(__name__)


class Validation(StatefulHook):
    """Keeps the model of the best validation AP, and stops a run that has ceased to improve.

    Attributes:
        best_found: that model's detections in `records`, which spare the final scoring a pass over them.
    """

    def __init__(self, folder: RunFolder, pipeline: Pipeline, records: list[ImageRecord]) -> None:
        self._folder, self._pipeline, self._records = folder, pipeline, records
        self.state = {"best_ap": -1.0, "best_at": 0, "thresholds": (None, None), "rule": None}
        self.best_found: list[Detections] | None = None

    def before_train(self) -> None:
        """Refuse a rule that these images cannot give, before any time is spent."""
        cfg = self.trainer.cfg
        self._settings = RuleSettings.from_config(
            cfg, [category.name for category in self._pipeline.categories]
        )
        self._groups = image_groups([record.name for record in self._records], cfg.DATASETS.GROUP_PATTERN)
        if self._settings.escape_rate:
            defective = [len(record.boxes) > 0 for record in self._records]
            require_images(len(set(self._groups[defective])), self._settings.escape_rate, "val")

    def after_step(self) -> None:
        """Validate, if it is time to."""
        trainer, state = self.trainer, self.state
        if not trainer.validation_due:
            return
        share_buffers(trainer.final_detector)
        found = detect_split(trainer.final_detector, self._pipeline, self._records, trainer.cfg.TEST.AMP)
        scored = self._score(found) if comm.is_main_process() else None
        ap, ap50, state["thresholds"], state["rule"] = comm.all_gather(scored)[0]
        trainer.storage.put_scalars(**{"val/AP": ap, "val/AP50": ap50}, smoothing_hint=False)
        improved = ap > state["best_ap"]
        logger.info(
            f"Iteration {trainer.done} (epoch {trainer.done / trainer.schedule.epoch:.1f}): "
            f"val AP {ap:.1f}, AP50 {ap50:.1f}{', the best so far' if improved else ''}"
        )
        if improved:
            state.update(best_ap=ap, best_at=trainer.done)
            self.best_found = found
            if comm.is_main_process():
                save_checkpoint(self.checkpoint(resumable=False), self._folder.best)
        elif 0 < trainer.schedule.patience <= trainer.done - state["best_at"]:
            logger.info(f"Stopping early: no gain since iteration {state['best_at']}.")
            trainer.converged = True

    def checkpoint(self, resumable: bool) -> Checkpoint:
        """The trainer's present model, with the thresholds and the rule of the latest validation."""
        rule = self.state.get("rule")
        snapshot = self.trainer.snapshot(self.state["thresholds"], resumable=resumable)
        return replace(snapshot, rule=AcceptanceRule.from_json(rule) if rule else None)

    def _score(self, found: list[Detections]) -> tuple:
        """AP, AP50, both thresholds and the rule, in the plain values that a checkpoint can hold."""
        matched = MatchedSplit(self._records, found, self._pipeline.categories)
        figures = matched.average_precision
        if not matched.matches.any_hit:
            # Any threshold would pass every part, so there is none, and `predict` refuses the model.
            return figures.AP, figures.AP50, (None, None), None
        chosen = Thresholds.choose(matched.matches, self.trainer.cfg.TEST.TARGET_RECALL)
        rule = None if self._settings == RuleSettings() else self._rule(matched, chosen.best_f1).to_json()
        return figures.AP, figures.AP50, (chosen.best_f1, chosen.for_recall), rule

    def _rule(self, matched: MatchedSplit, best_f1: float) -> AcceptanceRule:
        rule = choose_rule(self._settings, best_f1, matched.matches, matched.class_names)
        if not self._settings.escape_rate:
            return rule
        predictions = list(map(Prediction, self._records, matched.found))
        try:
            return calibrate_rule(
                rule, self._settings, predictions, self._groups, "val", "chose the checkpoint"
            )
        except UserError as error:  # a later validation may well succeed
            return replace(rule, basis=f"NOT CALIBRATED: {error}.")
