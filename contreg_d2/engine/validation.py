"""Validation during training, which chooses the best checkpoint, its thresholds and its acceptance rule."""

import logging
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from detectron2.utils import comm

from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.evaluation.calibration import (
    RuleSettings,
    choose_rule,
    fit_rule,
    require_parts,
    without_pass,
)
from contreg_d2.evaluation.matching import tolerated_labels
from contreg_d2.evaluation.parts import Prediction, count_defective_parts
from contreg_d2.evaluation.results import MatchedSplit, Thresholds
from contreg_d2.inference.pipeline import Pipeline
from contreg_d2.runs.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from contreg_d2.runs.folder import RunFolder
from contreg_d2.runtime.acceptance import AcceptanceRule
from contreg_d2.runtime.inspector import Inspector
from contreg_d2.runtime.model_file import Description
from contreg_d2.scoring.labelled import Seen
from contreg_d2.scoring.scorer import Scorer

from .hooks import StatefulHook
from .processes import share_buffers

logger = logging.getLogger(__name__)

_LEAST_GOOD = 20  # images: fewer say little about the scores that are usual


class Validation(StatefulHook):
    """Keeps the model of the best validation AP, and stops a run that has ceased to improve.

    Args:
        trained: the parts that the model trains on, which have no say in its rule.
        seen: for `Checkpoint.seen`.
    """

    def __init__(
        self,
        folder: RunFolder,
        pipeline: Pipeline,
        records: list[ImageRecord],
        trained: Seen,
        seen: dict[str, np.ndarray],
    ) -> None:
        self._folder, self._pipeline, self._records, self._seen = folder, pipeline, records, seen
        self._unseen = ~trained.among(records)
        self.state = {"best_ap": -1.0, "best_at": 0, "thresholds": (None, None), "rule": None}
        self._best: list[Prediction] = []

    def before_train(self) -> None:
        """Refuse a rule that these images cannot give, before any time is spent."""
        names = [category.name for category in self._pipeline.categories]
        self._settings = RuleSettings.from_config(self.trainer.cfg, names)
        limits, unseen = self._settings.limits, compress(self._records, self._unseen)
        faulty = [r for r in unseen if not tolerated_labels(r, self._pipeline.categories, limits).all()]
        if self._settings.escape_rate:
            require_parts(count_defective_parts(faulty), self._settings.escape_rate, "val")

    def after_step(self) -> None:
        """Validate, if it is time to."""
        trainer, state = self.trainer, self.state
        if not trainer.validation_due:
            return
        share_buffers(trainer.final_detector)
        predictions, (ap, ap50, state["thresholds"], state["rule"]) = self._validate()
        trainer.storage.put_scalars(**{"val/AP": ap, "val/AP50": ap50}, smoothing_hint=False)
        improved = ap > state["best_ap"]
        logger.info(
            f"Iteration {trainer.done} (epoch {trainer.done / trainer.schedule.epoch:.1f}): "
            f"val AP {ap:.1f}, AP50 {ap50:.1f}{', the best so far' if improved else ''}"
        )
        if improved:
            state.update(best_ap=ap, best_at=trainer.done)
            self._best = predictions
            if comm.is_main_process():
                save_checkpoint(self.checkpoint(resumable=False), self._folder.best)
        elif self._out_of_patience():
            logger.info(f"Stopping early: no gain since iteration {state['best_at']}.")
            trainer.converged = True

    def checkpoint(self, resumable: bool) -> Checkpoint:
        """The trainer's present model, with the thresholds and the rule of the latest validation."""
        snapshot = self.trainer.snapshot(self.state["thresholds"], resumable=resumable)
        rule = _rule_of(self.state["rule"]) or snapshot.default_rule
        if rule and resumable:
            rule = without_pass(rule, "the weights of a resume point were not validated. Use model_best.pth.")
        return replace(snapshot, rule=rule, seen=self._seen)

    def restore_best(self) -> tuple[Checkpoint, list[Prediction]]:
        """Give the trainer's detector the best weights, and return them with their predictions on val."""
        # A run that was stopped while it was scored has a surface model already, and will fit it again.
        best = replace(load_checkpoint(self._folder.best), surface={}, tails={})
        self.trainer.final_detector.load_state_dict(best.detector)
        if not self._best:  # they are from before the run was resumed
            self._best, (_, _, (best.threshold, best.recall_threshold), rule) = self._validate()
            best = replace(best, rule=_rule_of(rule), frames=self.trainer.frames, seen=self._seen)
            if comm.is_main_process():
                save_checkpoint(best, self._folder.best)
        return best, self._best

    def _out_of_patience(self) -> bool:
        # An untrained network's first boxes fit a few defects by luck, and learning loses those at first.
        learnt = self.state["best_ap"] >= self.trainer.cfg.SOLVER.PATIENCE_MIN_AP
        return learnt and 0 < self.trainer.schedule.patience <= self.trainer.done - self.state["best_at"]

    def _validate(self) -> tuple[list[Prediction], tuple]:
        """The predictions, then AP, AP50, both thresholds and the rule, in values that a checkpoint holds."""
        trainer = self.trainer
        stored = Description(self._pipeline, None, None, None, trainer.frames, "")
        scorer = Scorer(Inspector.around(trainer.final_detector, stored), trainer.cfg.TEST.AMP)
        predictions = scorer.predict(self._records)
        for_rule = [each for each in compress(predictions, self._unseen) if each.defective]
        if scorer.amp:  # the rule is for `predict`, which computes in 32 bits
            for_rule = replace(scorer, amp=False).predict([each.record for each in for_rule])
        scored = self._score(predictions, for_rule) if comm.is_main_process() else None
        good = [
            each.found.scores.max(initial=0) for each in predictions if each.judged and not each.defective
        ]
        if trainer.frames and len(good) >= _LEAST_GOOD:
            trainer.frames = replace(trainer.frames, good_scores=np.percentile(good, (10, 90)).tolist())
        return predictions, comm.all_gather(scored)[0]

    def _score(self, predictions: list[Prediction], for_rule: list[Prediction]) -> tuple:
        matched = MatchedSplit(self._records, [each.found for each in predictions], self._pipeline.categories)
        figures, settings = matched.average_precision, self._settings
        if not matched.matches.any_hit:
            # Any threshold would pass every part, so there is none, and `predict` refuses the model.
            return figures.AP, figures.AP50, (None, None), None
        chosen = Thresholds.choose(matched.matches, self.trainer.cfg.TEST.TARGET_RECALL)
        rule = choose_rule(settings, chosen.best_f1, matched.matches, matched.class_names)
        for_rule = [each.under(rule.limits) for each in for_rule]
        try:
            rule = fit_rule(rule, settings, for_rule, "val", "chose the checkpoint")
        except UserError as error:  # a later validation may well succeed
            rule = without_pass(rule, str(error))
        return figures.AP, figures.AP50, (chosen.best_f1, chosen.for_recall), rule.to_json()


def _rule_of(content: dict[str, Any] | None) -> AcceptanceRule | None:
    return AcceptanceRule.from_json(content) if content else None
