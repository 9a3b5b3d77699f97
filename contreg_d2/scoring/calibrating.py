"""Storing another acceptance rule in a trained model: `contreg calibrate`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from contreg_d2.data.records import Dataset
from contreg_d2.errors import UserError
from contreg_d2.evaluation.bootstrap import image_groups
from contreg_d2.evaluation.calibration import RuleSettings, calibrate_rule, choose_rule, require_images
from contreg_d2.evaluation.splits import JudgedSplit
from contreg_d2.evaluation.wording import part_findings, rule_text
from contreg_d2.inference.pipeline import Pipeline
from contreg_d2.inference.predictor import restore_model
from contreg_d2.runs.checkpoint import load_checkpoint, save_checkpoint
from contreg_d2.runs.folder import RunFolder
from contreg_d2.runtime.acceptance import AcceptanceRule
from contreg_d2.schema.values import flatten, with_values

from .labelled import (
    ALL,
    choose_splits,
    config_for,
    load_splits,
    same_folder,
    seen_images,
    with_model_classes,
)
from .scorer import Scorer

logger = logging.getLogger(__name__)


def calibrate(
    weights: Path, output: Path, overrides: Sequence[Any], data: Path | None = None, split: str | None = None
) -> AcceptanceRule:
    """Write a copy of the checkpoint `weights` with the rule that TEST.RULE describes, and return that rule.

    Args:
        overrides: `KEY VALUE` pairs under TEST.RULE, which change the model's own, or under DATASETS.
        data: a labelled folder, which only PER_CLASS and ESCAPE_RATE need. By default, the model's own.
        split: where to calibrate, or "all". By default test or, if there is none, val.
    """
    _check_request(weights, output, overrides)
    checkpoint = load_checkpoint(weights)
    cfg, names = config_for(checkpoint.cfg, data, overrides), [c.name for c in checkpoint.categories]
    settings = RuleSettings.from_config(cfg, names)
    if checkpoint.threshold is None:
        raise UserError(
            f"{weights} has no threshold, since no validation found a defect; train it for longer"
        )
    rule = choose_rule(settings, checkpoint.threshold, None, names)
    if settings.per_class or settings.escape_rate:
        pooled, own_data = split == ALL, checkpoint.cfg.DATASETS.PATH
        dataset = load_splits(cfg, checkpoint.cfg, weights, pool=pooled)
        dataset = with_model_classes(dataset, checkpoint.categories, weights)
        split = choose_splits(dataset, split and [split], ["val", "test"])[-1]
        model = restore_model(
            replace(checkpoint, cfg=config_for(cfg, None, ["MODEL.DEVICE", "auto"])), weights
        )
        pipeline = Pipeline.from_config(cfg, checkpoint.categories)
        scorer = Scorer(detector=model, pipeline=pipeline, rule=rule, frames=checkpoint.frames)
        uses = _earlier_uses(dataset, split, weights, whole=pooled and same_folder(dataset.root, own_data))
        rule = _fit(scorer, rule, settings, dataset, split, cfg.DATASETS.GROUP_PATTERN, uses)
    logger.info(f"\n{rule_text(rule)}")
    stored = with_values(checkpoint.cfg, dict(flatten(cfg.TEST.RULE, "TEST.RULE.")))
    save_checkpoint(replace(checkpoint, cfg=stored, rule=rule, training={}), output)
    return rule


def _check_request(weights: Path, output: Path, overrides: Sequence[Any]) -> None:
    if others := [key for key in overrides[::2] if not str(key).startswith(("TEST.RULE.", "DATASETS."))]:
        raise UserError(f"{others[0]}: only keys under TEST.RULE and DATASETS can be set here")
    if weights.suffix.lower() == ".onnx" or output.suffix.lower() != ".pth":
        raise UserError("calibrate reads and writes .pth files; `contreg export` then carries the rule over")
    run = RunFolder(output.parent)
    if output.exists() and (output.samefile(weights) or output in (run.best, run.final, *run.checkpoints())):
        raise UserError(f"{output} would be overwritten: give the calibrated model another name")


def _earlier_uses(dataset: Dataset, split: str, weights: Path, whole: bool) -> list[str]:
    """What the images of `split` have done for the model. With `whole`, they are all of its own data."""
    roles = {"train": "trained the model", "val": "chose the checkpoint"}
    return [
        use
        for role, use in roles.items()
        if whole or split == role or seen_images(dataset, [split], weights, role)
    ]


def _fit(
    scorer: Scorer,
    rule: AcceptanceRule,
    settings: RuleSettings,
    dataset: Dataset,
    split: str,
    pattern: str,
    uses: list[str],
) -> AcceptanceRule:
    """Choose the thresholds of single classes, on val if there is one, and calibrate on `split`."""
    place = f"the {split} split of {dataset.root.name}"
    if settings.escape_rate:
        groups = image_groups([record.name for record in dataset.splits[split] if len(record.boxes)], pattern)
        require_images(len(np.unique(groups)), settings.escape_rate, place)
    matched, judged = scorer.score(dataset, split, pattern)
    assert judged is not None
    if settings.per_class:
        if split != "val" and dataset.splits["val"]:
            matched, _ = replace(scorer, rule=None).score(dataset, "val", pattern)
        else:
            uses = [*uses, "chose the thresholds of the classes"]
        rule = choose_rule(settings, rule.threshold, matched.matches, matched.class_names)
    if settings.escape_rate:
        rule = calibrate_rule(rule, settings, judged.predictions, judged.groups, place, " and ".join(uses))
    parts = JudgedSplit(judged.predictions, rule, judged.class_names, judged.groups).parts
    logger.info("\n" + "\n".join(part_findings(parts, split)))
    return rule
