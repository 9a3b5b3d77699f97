"""Scoring stored models on labelled data: `contreg evaluate` for one or two, and `train --eval-only`."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm
from tabulate import tabulate

from contreg_d2.config.datasets import load_data, require_boxes
from contreg_d2.config.loading import config_from_text
from contreg_d2.config.resolve import allow_for_crowded_images
from contreg_d2.data.records import Dataset
from contreg_d2.errors import UserError
from contreg_d2.evaluation.paired import (
    ChangeKind,
    Evaluated,
    Gate,
    ap_differences,
    changed_verdicts,
    gate,
    rate_differences,
)
from contreg_d2.evaluation.precision import WITHOUT_HITS
from contreg_d2.evaluation.results import Thresholds
from contreg_d2.evaluation.wording import DIFFERENCE_HEADER, difference_rows
from contreg_d2.files import write_json
from contreg_d2.inference import Predictor
from contreg_d2.inference.pipeline import description_of, restore_model
from contreg_d2.runs.checkpoint import load_checkpoint
from contreg_d2.runs.folder import SCORED_SPLITS, RunFolder
from contreg_d2.runs.scores import refuse_scoring_among_data, scores_output, sides
from contreg_d2.runs.upgrade import write_versioned
from contreg_d2.runtime.inspector import Inspector
from contreg_d2.schema.keys import needs_boxes
from contreg_d2.schema.values import flatten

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
    with_unseen_good,
)
from .scorer import ScoredSplit, Scorer, log_results, score_dataset

logger = logging.getLogger(__name__)

_MOVE_SCORES = ("MODEL.", "INPUT.", "TEST.AMP", "TEST.DETECTIONS_PER_IMAGE")
_UNSURE = (
    "{} trained on this folder, and lacks its run's splits.json to tell on which images. "
    "So its scores may run high."
)
_NAMED = 10  # of the defective images that now pass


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
    cfg = checkpoint.cfg = config_for(stored, None, ["MODEL.DEVICE", "auto", *overrides])
    # Unlike `load_splits`, this splits other data too, since the confidences are chosen on its val.
    run, same_data = RunFolder(weights.parent), same_folder(cfg.DATASETS.PATH, stored.DATASETS.PATH)
    dataset = load_data(cfg, run.saved_splits() if same_data else None, run.saved_fingerprint())
    dataset = with_unseen_good(dataset, cfg.DATASETS.GOOD, stored.DATASETS.GOOD)
    dataset = with_model_classes(dataset, checkpoint.categories, weights)
    if stored.TEST.RULE != cfg.TEST.RULE:
        raise UserError("scoring uses the rule that is stored in the model; `contreg calibrate` changes it")
    before = dict(flatten(stored))
    changed = [key for key, value in flatten(cfg) if before[key] != value and key.startswith(_MOVE_SCORES)]
    changed = [key for key in changed if key not in ("MODEL.DEVICE", "MODEL.WEIGHTS")]
    refuse_scoring_among_data(output, cfg)
    if fixed := [key for key in changed if key.startswith("MODEL.SURFACE.")]:
        raise UserError(f"{fixed[0]}: scoring uses the stored surface model; `contreg calibrate` changes it")
    if needs_boxes(cfg):
        require_boxes(dataset.splits["val"], "validation split")
    allow_for_crowded_images(cfg, dataset)

    if checkpoint.rule and changed:
        checkpoint.rule = checkpoint.rule.without_claim(f"it was chosen with another {changed[0]}")
    description = description_of(checkpoint, weights, cfg.MODEL.DEVICE)
    inspector = Inspector.around(restore_model(checkpoint, weights), description, weights)
    trained = seen_by(weights, stored, checkpoint.seen, dataset)
    if trained.unsure:
        logger.warning(_UNSURE.format(weights))
    with output.writing() if comm.is_main_process() else nullcontext(output.folder) as folder:
        results = score_dataset(inspector, dataset, folder, cfg.TEST, trained)
        if comm.is_main_process():
            write_json(RunFolder(folder).results, results, indent=1)
    log_results(results)
    logger.info(f"Written to {output.folder}.")
    return results


def evaluate_models(
    weights: Sequence[Path],
    output: Path,
    data: Path | None = None,
    splits: Sequence[str] | None = None,
    overrides: Sequence[Any] = (),
    device: str = "auto",
    *,
    max_extra_stops: float = 0.0,
    report: Callable[[Evaluated], object] = lambda evaluated: None,
) -> Evaluated:
    """Score one or two .pth or .onnx files, and write their scores and their difference into `output`.

    Args:
        data: a labelled folder. By default, the first model's own.
        splits: those to score, or ["all"] for every image as one. By default, val and test.
        overrides: `KEY VALUE` pairs under DATASETS, which say how to read the data.
        max_extra_stops: by how many points B's stopped rate may exceed A's, for B to be no worse.
        report: adds files to the scores, before all of them take the place of the earlier ones.
    """
    destination = scores_output(output, compared=len(weights) == 2)
    destination.clear()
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
    refuse_scoring_among_data(destination, cfg)
    dataset = load_splits(cfg, stored[0], weights[0], pool=ALL in (splits or ()))
    chosen = choose_splits(dataset, splits, SCORED_SPLITS)
    views = [
        with_model_classes(dataset, p.categories, path) for p, path in zip(predictors, weights, strict=True)
    ]
    with destination.writing() as stage:
        scored, cautions, models = [], [], _places(weights, stage)
        for (path, place), predictor, config, view in zip(models, predictors, stored, views, strict=True):
            logger.info(f"\n{f'{place.name}: ' * (place != stage)}{path}")
            unknown = [category.name for category in view.categories[len(predictor.categories) :]]
            if unknown and needs_boxes(config):
                cautions.append(unknown_classes_text(unknown, path))
            if (trained := seen_by(path, config, predictor.seen, view)).unsure:
                cautions.append(_UNSURE.format(path))
                logger.warning(cautions[-1])
            scored.append(_score(predictor, config, view, chosen, trained, RunFolder(place)))
        pipelines = [predictor.pipeline for predictor in predictors]
        evaluated = Evaluated(dataset.root, stage, models, {}, cautions, pipelines=pipelines)
        if len(scored) == 2:
            evaluated = _compared(
                evaluated, scored[0], scored[1], trained, max_extra_stops, cfg.TEST.PART_RATES
            )
        report(evaluated)
    _log_comparison(evaluated)
    return replace(evaluated, folder=destination.folder, models=_places(weights, destination.folder))


def _places(weights: Sequence[Path], folder: Path) -> list[tuple[Path, Path]]:
    folders = [side.path for side in sides(RunFolder(folder))] if len(weights) == 2 else [folder]
    return list(zip(weights, folders, strict=True))


def _score(
    predictor: Predictor, cfg: CfgNode, dataset: Dataset, splits: list[str], trained: Seen, folder: RunFolder
) -> dict[str, ScoredSplit]:
    allow_for_crowded_images(cfg, dataset)
    predictor.pipeline = replace(predictor.pipeline, max_detections=cfg.TEST.DETECTIONS_PER_IMAGE)
    scorer = Scorer(predictor, part_rates=cfg.TEST.PART_RATES)
    scored = {split: scorer.score(dataset, split) for split in splits}
    best_f1, for_recall = (
        WITHOUT_HITS if t is None else t for t in (predictor.threshold, predictor.recall_threshold)
    )
    results = scorer.write(folder, scored, Thresholds(best_f1, for_recall, cfg.TEST.TARGET_RECALL), trained)
    write_json(folder.results, results, indent=1)
    log_results(results)
    return scored


def _compared(
    evaluated: Evaluated,
    a: dict[str, ScoredSplit],
    b: dict[str, ScoredSplit],
    trained: Seen,
    max_extra_stops: float,
    part_rates: bool,
) -> Evaluated:
    """Add the differences, the changed verdicts and the gate, and write difference.json.

    Args:
        trained: the parts that B trained on.
    """
    differences = {split: ap_differences(a[split][0], b[split][0]) for split in a}
    first, second = ({split: judged for split, (_, judged) in own.items() if judged} for own in (a, b))
    if first and second:
        for split, own in differences.items() if part_rates else ():
            own.update(rate_differences(first[split], second[split]))
        predictions = [prediction for own in second.values() for prediction in own.predictions]
        defective = np.array([prediction.defective for prediction in predictions], bool)
        before, after = ([v for split in own.values() for v in split.verdicts] for own in (first, second))
        unseen = ~trained.among([prediction.record for prediction in predictions])
        changes = changed_verdicts(first, second)
        decision = gate(before, after, defective, unseen, max_extra_stops)
    else:
        changes, decision = [], Gate(False, [f"{'A' if second else 'B'} gives no verdicts to compare."])
    if trained.unsure:
        objections = [] if decision.no_worse else decision.reasons
        decision = Gate(
            False, [*objections, "B may have trained on these images: give --data that is new to it."]
        )
    figures = {split: {name: asdict(d) for name, d in own.items()} for split, own in differences.items()}
    names = {letter: str(path) for letter, (path, _) in zip("ab", evaluated.models, strict=True)}
    write_versioned(RunFolder(evaluated.folder).difference, {**names, **figures, "gate": asdict(decision)})
    return replace(evaluated, differences=differences, changes=changes, gate=decision)


def _log_comparison(evaluated: Evaluated) -> None:
    for split, own in evaluated.differences.items():
        header = [f"on {split}", *DIFFERENCE_HEADER[1:]]
        logger.info("\n" + tabulate(difference_rows(own), header, disable_numparse=True))
    if counts := Counter(str(change.kind) for change in evaluated.changes):
        logger.info("\n" + tabulate(counts.items(), ["changed verdicts", "images"]))
    if escapes := [change.record.name for change in evaluated.changes if change.kind is ChangeKind.ESCAPES]:
        more = f" and {len(escapes) - _NAMED} more" * (len(escapes) > _NAMED)
        logger.info(f"\nDefective images that only B passes: {', '.join(escapes[:_NAMED])}{more}.")
    if evaluated.gate:
        logger.info("\n" + " ".join(evaluated.gate.sentences))
