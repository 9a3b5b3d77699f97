"""Scoring one or two models at their stored rules, on any labelled folder: `contreg evaluate`."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from tabulate import tabulate

from contreg_d2.config.loading import config_from_text
from contreg_d2.config.resolve import allow_for_crowded_images
from contreg_d2.data.records import Dataset
from contreg_d2.errors import UserError
from contreg_d2.evaluation.operating_point import WITHOUT_HITS
from contreg_d2.evaluation.paired import Difference, Evaluated, ap_differences, rate_differences
from contreg_d2.evaluation.parts import part_numbers
from contreg_d2.evaluation.results import results_to_json
from contreg_d2.evaluation.splits import Thresholds
from contreg_d2.evaluation.wording import DIFFERENCE_HEADER, difference_rows, results_text
from contreg_d2.files import write_json
from contreg_d2.inference import Predictor
from contreg_d2.runs.folder import FORMAT_VERSION, SCORED_SPLITS, RunFolder
from contreg_d2.runs.scores import clear_scores, scoring_folder, sides

from .labelled import (
    ALL,
    Seen,
    choose_splits,
    config_for,
    load_splits,
    same_folder,
    seen_by,
    unknown_classes_text,
    with_model_classes,
)
from .scorer import ScoredSplit, Scorer

logger = logging.getLogger(__name__)


def evaluate_models(
    weights: Sequence[Path],
    output: Path,
    data: Path | None = None,
    splits: Sequence[str] | None = None,
    overrides: Sequence[Any] = (),
    device: str = "auto",
) -> Evaluated:
    """Score one or two .pth or .onnx files, and write their scores and their difference into `output`.

    Args:
        data: a labelled folder. By default, the first model's own.
        splits: those to score, or ["all"] for every image as one. By default, val and test.
        overrides: `KEY VALUE` pairs under DATASETS, which say how to read the data.
    """
    if not 1 <= len(weights) <= 2:
        raise UserError(
            f"--weights takes one model or two, not {len(weights)}; put KEY VALUE pairs before it"
        )
    if others := [key for key in overrides[::2] if not str(key).startswith("DATASETS.")]:
        raise UserError(
            f"{others[0]}: a model is scored as it is stored, so only keys under DATASETS can be set"
        )
    predictors = [Predictor(path, device=device) for path in weights]
    stored = [config_from_text(own.config_text, path) for own, path in zip(predictors, weights, strict=True)]
    cfg = config_for(stored[0], data, overrides)
    folder = scoring_folder(output, cfg)
    dataset = load_splits(cfg, stored[0], weights[0], pool=ALL in (splits or ()))
    chosen = choose_splits(dataset, splits, SCORED_SPLITS)
    views = [
        with_model_classes(dataset, own.categories, path)
        for own, path in zip(predictors, weights, strict=True)
    ]

    clear_scores(folder)
    folders = sides(folder) if len(weights) == 2 else [folder]
    scored, cautions = [], []
    for path, predictor, config, view, place in zip(weights, predictors, stored, views, folders, strict=True):
        logger.info(f"\n{f'{place.path.name}: ' * (place is not folder)}{path}")
        trained = seen_by(path, config, predictor.seen, view)
        scored.append(_score(predictor, config, view, chosen, trained or Seen(), place))
        if unknown := [category.name for category in view.categories[len(predictor.categories) :]]:
            cautions.append(unknown_classes_text(unknown, path))
        if trained is None and same_folder(dataset.root, config.DATASETS.PATH):
            cautions.append(
                f"{path} trained on this folder, and lacks its run's splits.json to tell on which images. "
                "So its scores may run high."
            )
            logger.warning(cautions[-1])
    differences = {}
    if len(scored) == 2:
        differences = {split: _compare(scored[0][split], scored[1][split]) for split in chosen}
        _report_differences(differences, weights, folder)
    models = [(path, place.path) for path, place in zip(weights, folders, strict=True)]
    return Evaluated(dataset.root, folder.path, models, differences, cautions)


def _score(
    predictor: Predictor, cfg: CfgNode, dataset: Dataset, splits: list[str], trained: Seen, folder: RunFolder
) -> dict[str, ScoredSplit]:
    allow_for_crowded_images(cfg, dataset)
    predictor.pipeline = replace(predictor.pipeline, max_detections=cfg.TEST.DETECTIONS_PER_IMAGE)
    scorer = Scorer(predictor)
    scored = {split: scorer.score(dataset, split) for split in splits}
    best_f1, for_recall = (
        WITHOUT_HITS if t is None else t for t in (predictor.threshold, predictor.recall_threshold)
    )
    results = scorer.write(folder, scored, Thresholds(best_f1, for_recall, cfg.TEST.TARGET_RECALL), trained)
    write_json(folder.results, results_to_json(results), indent=1)
    logger.info(results_text(results))
    return scored


def _compare(a: ScoredSplit, b: ScoredSplit) -> dict[str, Difference]:
    groups = part_numbers(a[0].records)
    return ap_differences(a[0], b[0], groups) | (rate_differences(a[1], b[1]) if a[1] and b[1] else {})


def _report_differences(
    differences: dict[str, dict[str, Difference]], weights: Sequence[Path], folder: RunFolder
) -> None:
    content = {split: {name: asdict(d) for name, d in own.items()} for split, own in differences.items()}
    names = {"a": str(weights[0]), "b": str(weights[1])}
    write_json(folder.difference, {"format_version": FORMAT_VERSION, **names, **content}, indent=1)
    for split, own in differences.items():
        header = [f"on {split}", *DIFFERENCE_HEADER[1:]]
        logger.info("\n" + tabulate(difference_rows(own), header, disable_numparse=True))
