"""Scoring a checkpoint again as its run did, on its own data or on other data: `train --eval-only`."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from detectron2.utils import comm

from contreg_d2.config.datasets import load_data, require_boxes
from contreg_d2.config.resolve import allow_for_crowded_images
from contreg_d2.data.records import Dataset
from contreg_d2.errors import UserError
from contreg_d2.files import write_json
from contreg_d2.inference.pipeline import description_of, restore_model
from contreg_d2.runs.checkpoint import Checkpoint, load_checkpoint
from contreg_d2.runs.folder import RunFolder
from contreg_d2.runs.scores import refuse_scoring_among_data, scores_output
from contreg_d2.runtime.inspector import Inspector
from contreg_d2.schema.values import flatten

from .labelled import Seen, config_for, same_folder, seen_by, with_model_classes, with_unseen_good
from .scorer import log_results, score_dataset

logger = logging.getLogger(__name__)

_MOVE_SCORES = ("MODEL.", "INPUT.", "TEST.AMP", "TEST.DETECTIONS_PER_IMAGE")


def evaluate(weights: str | Path, output_dir: str | Path, overrides: Sequence[Any] = ()) -> dict[str, Any]:
    """Score a checkpoint under its own config with `KEY VALUE` overrides, and return results.json's content.

    As after training, `confidence` and `operating_point` are chosen on the data's val split. `stored_rule`
    and `parts` are at the checkpoint's own rule. The files go to `output_dir` or, if that holds a training
    run, to eval/ inside it.
    """
    weights, output = Path(weights), scores_output(Path(output_dir))
    if comm.is_main_process():
        output.clear()
    checkpoint = load_checkpoint(weights)
    stored = checkpoint.cfg
    dataset = data_for(checkpoint, weights, ["MODEL.DEVICE", "auto", *overrides])
    cfg = checkpoint.cfg
    if stored.TEST.RULE != cfg.TEST.RULE:
        raise UserError("scoring uses the rule that is stored in the model; `contreg calibrate` changes it")
    before = dict(flatten(stored))
    changed = [key for key, value in flatten(cfg) if before[key] != value and key.startswith(_MOVE_SCORES)]
    changed = [key for key in changed if key not in ("MODEL.DEVICE", "MODEL.WEIGHTS")]
    refuse_scoring_among_data(output, cfg)
    require_boxes(dataset.splits["val"], "validation split")
    allow_for_crowded_images(cfg, dataset)

    if checkpoint.rule and changed:
        checkpoint.rule = checkpoint.rule.without_claim(f"it was chosen with another {changed[0]}")
    inspector = Inspector.around(restore_model(checkpoint, weights), description_of(checkpoint), weights)
    trained = seen_by(weights, stored, checkpoint.seen, dataset) or Seen()
    with output.writing() if comm.is_main_process() else nullcontext(output.folder) as folder:
        results = score_dataset(inspector, dataset, folder, cfg.TEST, trained)
        if comm.is_main_process():
            write_json(RunFolder(folder).results, results, indent=1)
    log_results(results)
    logger.info(f"Written to {output.folder}.")
    return results


def data_for(checkpoint: Checkpoint, weights: Path, overrides: Sequence[Any]) -> Dataset:
    """Give the checkpoint a config with `overrides`, and load its data, in the run's own splits if it can.

    The model's classes come first in the result, in the model's order.
    """
    stored = checkpoint.cfg
    cfg = checkpoint.cfg = config_for(stored, None, overrides)
    same_data = same_folder(cfg.DATASETS.PATH, stored.DATASETS.PATH)
    run = RunFolder(weights.parent)
    dataset = load_data(cfg, run.saved_splits() if same_data else None, run.saved_fingerprint())
    dataset = with_unseen_good(dataset, cfg.DATASETS.GOOD, stored.DATASETS.GOOD)
    return with_model_classes(dataset, checkpoint.categories, weights)
