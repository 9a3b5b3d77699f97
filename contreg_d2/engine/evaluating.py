"""Scoring a checkpoint again, on its own data or on other data."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.utils import comm

from contreg_d2.config.resolve import allow_for_crowded_images
from contreg_d2.config.validation import validate
from contreg_d2.config.values import apply_overrides
from contreg_d2.data.records import Category, Dataset
from contreg_d2.errors import UserError
from contreg_d2.files import write_json
from contreg_d2.inference.pipeline import Pipeline
from contreg_d2.inference.predictor import restore_model
from contreg_d2.runs.checkpoint import Checkpoint, load_checkpoint
from contreg_d2.runs.folder import RunFolder

from .data import load_data, require_boxes
from .scoring import log_results, score_dataset

logger = logging.getLogger(__name__)


def evaluate(weights: str | Path, output_dir: str | Path, overrides: Sequence[Any] = ()) -> dict[str, Any]:
    """Score a checkpoint under its own config with `KEY VALUE` overrides, and return the results.

    The files go to `output_dir` or, if that holds a training run, to eval/ inside it.
    """
    weights = Path(weights)
    checkpoint = load_checkpoint(weights)
    cfg = checkpoint.cfg
    cfg.MODEL.DEVICE = "auto"
    dataset = data_for(checkpoint, weights, overrides)
    require_boxes(dataset.splits["val"], "validation split")
    allow_for_crowded_images(cfg, dataset)

    folder = Path(output_dir, "eval" if any(Path(output_dir).glob("*.pth")) else "")
    model, pipeline = restore_model(checkpoint, weights), Pipeline.from_config(cfg, dataset.categories)
    results = score_dataset(model, pipeline, dataset, folder, cfg.TEST)
    if comm.is_main_process():
        write_json(folder / "results.json", results, indent=1)
    log_results(results)
    logger.info(f"Written to {folder}.")
    return results


def data_for(checkpoint: Checkpoint, weights: Path, overrides: Sequence[Any]) -> Dataset:
    """Apply `overrides` to the checkpoint's config and load its data, in the run's own splits if it can."""
    cfg, trained_on = checkpoint.cfg, checkpoint.cfg.DATASETS.PATH
    apply_overrides(cfg, overrides)
    validate(cfg)
    same_data = Path(cfg.DATASETS.PATH).resolve() == Path(trained_on)
    dataset = load_data(cfg, RunFolder(weights.parent).saved_splits() if same_data else None)
    return _with_model_labels(dataset, checkpoint.categories, weights)


def _with_model_labels(dataset: Dataset, known: list[Category], weights: Path) -> Dataset:
    """The data with its classes in the model's order, matched by name and keeping the data's ids."""
    names = [category.name for category in known]
    given = {category.name: category for category in dataset.categories}
    used = {
        dataset.categories[label].name
        for records in dataset.splits.values()
        for record in records
        for label in record.classes
    }
    if unknown := sorted(used - set(names)):
        raise UserError(f"{weights} was trained on {', '.join(names)}; the data has {', '.join(unknown)}")
    spare_ids = count(max(category.id for category in dataset.categories) + 1)
    categories = [given.get(name) or Category(next(spare_ids), name) for name in names]
    labels = np.array([names.index(name) if name in names else -1 for name in given])
    splits = {
        split: [replace(record, classes=labels[record.classes]) for record in records]
        for split, records in dataset.splits.items()
    }
    return replace(dataset, categories=categories, splits=splits)
