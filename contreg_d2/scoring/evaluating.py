"""Scoring a checkpoint again as its run did, on its own data or on other data: `train --eval-only`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.utils import comm

from contreg_d2.config.datasets import load_data, require_boxes
from contreg_d2.config.resolve import allow_for_crowded_images
from contreg_d2.data.records import Dataset
from contreg_d2.errors import UserError
from contreg_d2.files import write_json
from contreg_d2.inference.pipeline import Pipeline
from contreg_d2.inference.predictor import restore_model
from contreg_d2.runs.checkpoint import Checkpoint, load_checkpoint
from contreg_d2.runs.folder import RunFolder
from contreg_d2.runs.scores import clear_scores, scoring_folder

from .labelled import config_for, same_folder, with_model_classes, with_unseen_good
from .scorer import log_results, score_dataset

logger = logging.getLogger(__name__)


def evaluate(weights: str | Path, output_dir: str | Path, overrides: Sequence[Any] = ()) -> dict[str, Any]:
    """Score a checkpoint under its own config with `KEY VALUE` overrides, and return results.json's content.

    As after training, `confidence` and `operating_point` are chosen on the data's val split. `stored_rule`
    and `parts` are at the checkpoint's own rule. The files go to `output_dir` or, if that holds a training
    run, to eval/ inside it.
    """
    weights = Path(weights)
    checkpoint = load_checkpoint(weights)
    stored_rule = checkpoint.cfg.TEST.RULE
    dataset = data_for(checkpoint, weights, ["MODEL.DEVICE", "auto", *overrides])
    cfg = checkpoint.cfg
    if stored_rule != cfg.TEST.RULE:
        raise UserError("scoring uses the rule that is stored in the model; `contreg calibrate` changes it")
    folder = scoring_folder(Path(output_dir), cfg)
    require_boxes(dataset.splits["val"], "validation split")
    allow_for_crowded_images(cfg, dataset)

    model, pipeline = restore_model(checkpoint, weights), Pipeline.from_config(cfg, checkpoint.categories)
    if comm.is_main_process():
        clear_scores(folder)
    results = score_dataset(model, pipeline, dataset, folder.path, cfg.TEST, checkpoint=checkpoint)
    if comm.is_main_process():
        write_json(folder.results, results, indent=1)
    log_results(results)
    logger.info(f"Written to {folder.path}.")
    return results


def data_for(checkpoint: Checkpoint, weights: Path, overrides: Sequence[Any]) -> Dataset:
    """Give the checkpoint a config with `overrides`, and load its data, in the run's own splits if it can.

    The model's classes come first in the result, in the model's order.
    """
    stored = checkpoint.cfg
    cfg = checkpoint.cfg = config_for(stored, None, overrides)
    same_data = same_folder(cfg.DATASETS.PATH, stored.DATASETS.PATH)
    dataset = load_data(cfg, RunFolder(weights.parent).saved_splits() if same_data else None)
    dataset = with_unseen_good(dataset, cfg.DATASETS.GOOD, stored.DATASETS.GOOD)
    return with_model_classes(dataset, checkpoint.categories, weights)
