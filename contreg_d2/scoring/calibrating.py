"""Storing another acceptance rule in a trained model: `contreg calibrate`."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, compress, takewhile
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from contreg_d2.config.resolve import resolve_surface
from contreg_d2.data.dataset.splits import train_subset
from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.evaluation.calibration import (
    REMEDIES,
    RuleSettings,
    choose_rule,
    fit_rule,
    require_parts,
)
from contreg_d2.evaluation.parts import JudgedSplit, Prediction, count_defective_parts
from contreg_d2.evaluation.wording import part_cautions, part_findings, rule_text
from contreg_d2.inference.pipeline import description_of, restore_for_prediction
from contreg_d2.inference.predictor import is_onnx
from contreg_d2.modeling.weights.hub import with_commits
from contreg_d2.runs.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from contreg_d2.runtime.acceptance import AcceptanceRule
from contreg_d2.runtime.inspector import Inspector
from contreg_d2.schema.values import flatten, with_values
from contreg_d2.surface.model import SurfaceModel

from .labelled import (
    ALL,
    Seen,
    choose_splits,
    config_for,
    load_splits,
    same_folder,
    seen_by,
    signatures_of,
    training_frames,
    with_model_classes,
)
from .scorer import Scorer
from .surfacing import with_surface

logger = logging.getLogger(__name__)

_SURFACE = "MODEL.SURFACE."


def calibrate(
    weights: Path,
    output: Path,
    overrides: Sequence[Any],
    data: Path | None = None,
    split: str | None = None,
    train_folds: Callable[[CfgNode], list[Path]] | None = None,
) -> AcceptanceRule:
    """Write a copy of the checkpoint `weights` with the rule that TEST.RULE describes, and return that rule.

    Args:
        overrides: `KEY VALUE` pairs: INPUT.MM_PER_PIXEL, or keys under TEST.RULE or DATASETS. With any
            under MODEL.SURFACE, the surface model is fitted again to the model's own data, or removed.
        data: a labelled folder. By default, the model's own.
        split: where to choose the rule, or "all". By default test for an ESCAPE_RATE, and otherwise val.
        train_folds: for cross-validation. It trains the folds of a config, and gives their checkpoints.
    """
    allowed = ("TEST.RULE.", "DATASETS.", "INPUT.MM_PER_PIXEL", _SURFACE)
    if others := [key for key in overrides[::2] if not str(key).startswith(allowed)]:
        raise UserError(
            f"{others[0]}: only keys under TEST.RULE and DATASETS can be set here, "
            f"besides {allowed[2]} and MODEL.SURFACE"
        )
    if is_onnx(weights) or output.suffix.lower() != ".pth":
        raise UserError("calibrate reads and writes .pth files; `contreg export` then carries the rule over")
    checkpoint = load_checkpoint(weights)
    cfg, names = config_for(checkpoint.cfg, data, overrides), [c.name for c in checkpoint.categories]
    settings, earlier = RuleSettings.from_config(cfg, names), checkpoint.default_rule
    if checkpoint.threshold is None or earlier is None:
        raise UserError(f"{weights} has no threshold, since no validation found a defect. {REMEDIES}")
    if train_folds and (data or split or not settings.escape_rate):
        raise UserError("--folds needs TEST.RULE.ESCAPE_RATE, and takes neither --data nor --split")
    rule = choose_rule(settings, checkpoint.threshold, None, names)
    known: list[Prediction] = []
    if refitted := any(str(key).startswith(_SURFACE) for key in overrides[::2]):
        if data or train_folds:
            raise UserError("a surface model is fitted to the model's own data: leave out --data and --folds")
        checkpoint, known = _with_new_surface(replace(checkpoint, rule=rule), cfg, weights)
    needs_data = settings.per_class or settings.escape_rate or data or refitted
    if checkpoint.surface and _has_data(cfg):
        needs_data = True
    elif checkpoint.surface:
        rule = replace(rule, fail_suspicion=earlier.fail_suspicion, review_suspicion=earlier.review_suspicion)
    if needs_data or (_has_data(cfg) and not settings.review_threshold):
        rule = _fit(rule, settings, weights, checkpoint, cfg, split, train_folds, known)
    elif not settings.review_threshold:
        rule = _stopping_like(rule, earlier)
    logger.info(f"\n{rule_text(rule)}")
    scale = {"INPUT.MM_PER_PIXEL": cfg.INPUT.MM_PER_PIXEL}
    stored = with_values(checkpoint.cfg, dict(flatten(cfg.TEST.RULE, "TEST.RULE.")) | scale)
    save_checkpoint(replace(checkpoint, cfg=stored, rule=rule, training={}), output)
    return rule


def _with_new_surface(
    checkpoint: Checkpoint, cfg: CfgNode, weights: Path
) -> tuple[Checkpoint, list[Prediction]]:
    """`checkpoint` with the surface model that `cfg` describes, if any, and its predictions on val."""
    if not _has_data(cfg):
        raise UserError(
            f"the data of {weights} is needed, but {cfg.DATASETS.PATH} was not found: set DATASETS.PATH"
        )
    # The model has then learnt from these good parts, and scoring must know it.
    changes = dict(flatten(cfg.MODEL.SURFACE, _SURFACE))
    if cfg.MODEL.SURFACE.ENABLED and cfg.DATASETS.GOOD:
        changes["DATASETS.GOOD"] = str(Path(cfg.DATASETS.GOOD).expanduser().resolve())
    stored = with_values(checkpoint.cfg, changes).clone()
    checkpoint = replace(checkpoint, cfg=stored, surface={}, tails={})
    if not cfg.MODEL.SURFACE.ENABLED:
        return checkpoint, []
    dataset = with_model_classes(
        load_splits(cfg, stored, weights, quiet=True), checkpoint.categories, weights
    )
    if not dataset.splits["train"]:
        raise UserError(
            f"nothing tells which images {weights} trained on: put its run's splits.json beside it"
        )
    if cfg.DATASETS.GOOD and (frames := training_frames(dataset, description_of(checkpoint).pipeline)):
        checkpoint.frames = replace(
            frames, good_scores=checkpoint.frames.good_scores if checkpoint.frames else ()
        )
    stored.defrost()
    resolve_surface(stored, dataset.splits["train"])
    stored.MODEL.REVISIONS = with_commits(stored.MODEL.REVISIONS)
    records = train_subset(dataset.splits["train"], stored.DATASETS.TRAIN_FRACTION, stored.SEED)
    trained = seen_by(weights, stored, checkpoint.seen, dataset)
    detector = restore_for_prediction(checkpoint, weights, "auto")
    return with_surface(
        checkpoint, detector, SurfaceModel.unfitted(stored), dataset, records, trained, "auto"
    )


def _has_data(cfg: CfgNode) -> bool:
    return bool(cfg.DATASETS.PATH) and Path(cfg.DATASETS.PATH).expanduser().is_dir()


def _stopping_like(rule: AcceptanceRule, earlier: AcceptanceRule) -> AcceptanceRule:
    """`rule`, with a review band from the lowest score at which only `earlier` would stop a part."""
    by_class = earlier.class_thresholds.items()
    raised = [then for name, then in by_class if rule.class_thresholds.get(name, rule.threshold) > then]
    basis = "The model's data was not found, so the rule stops what the one before it did"
    spared = rule.min_size > earlier.min_size or (rule.limits and rule.limits != earlier.limits)
    basis += ", but for detections that no longer count." if spared else "."
    return replace(
        rule,
        review_threshold=min(
            [replace(earlier, fail_suspicion=None, review_suspicion=None).passes_below, *raised]
        ),
        basis=basis,
    )


def _fit(
    rule: AcceptanceRule,
    settings: RuleSettings,
    weights: Path,
    checkpoint: Checkpoint,
    cfg: CfgNode,
    wanted: str | None,
    train_folds: Callable[[CfgNode], list[Path]] | None,
    known: Sequence[Prediction],
) -> AcceptanceRule:
    """Choose the thresholds of single classes, on val if there is one, and fit the rule to the parts.

    `known` are predictions of this model that need not be made again.
    """
    dataset = load_splits(cfg, checkpoint.cfg, weights, pool=wanted == ALL)
    dataset = with_model_classes(dataset, checkpoint.categories, weights)
    present = choose_splits(dataset, [wanted] if wanted else None, ["val", "test"])
    split = present[-1] if settings.escape_rate else present[0]
    trained, chose = _seen_in_its_run(weights, checkpoint, dataset)
    place = dataset.root.name if train_folds else f"the {split} split of {dataset.root.name}"
    records = [*dataset.splits["val"], *dataset.splits["test"]] if train_folds else dataset.splits[split]
    unseen = _unseen(records, trained, weights, place)
    if settings.escape_rate:
        counted = chain(*dataset.splits.values()) if train_folds else unseen
        require_parts(count_defective_parts(counted), settings.escape_rate, place)
    uses = ["chose the checkpoint"] if chose.among(unseen).any() else []
    if settings.per_class:
        source = "val" if dataset.splits["val"] else split
        own = [*compress(dataset.splits[source], ~trained.among(dataset.splits[source]))]
        matched, _ = _scorer(checkpoint, weights, rule).score(
            replace(dataset, splits={source: own}, good={}), source
        )
        rule = choose_rule(settings, rule.threshold, matched.matches, matched.class_names)
        uses += ["chose the thresholds of the classes"] * (source == split)
    judged, by_path = [*unseen, *dataset.good.get(split, [])], {each.record.path: each for each in known}
    at_hand = [by_path[record.path] for record in takewhile(lambda record: record.path in by_path, judged)]
    predictions = _scorer(checkpoint, weights, rule).predict(judged, at_hand)
    folds = [_held_out(fold, rule) for fold in train_folds(cfg)] if train_folds else []
    rule = fit_rule(rule, settings, predictions, place, " and ".join(uses), folds)
    parts = JudgedSplit(predictions, rule, [category.name for category in dataset.categories]).parts
    where = "val and test" if train_folds else split
    logger.info("\n" + "\n".join([*part_findings(parts, where), *part_cautions(parts, where)]))
    return rule


def _unseen(records: Sequence[ImageRecord], trained: Seen, weights: Path, place: str) -> list[ImageRecord]:
    leaked = trained.among(records)
    unseen = list(compress(records, ~leaked))
    if leaked.any():
        text = (
            f"{weights} trained on the parts in {leaked.sum()} of the {len(records)} images of "
            f"{place}, such as {records[int(leaked.argmax())].name}"
        )
        if not count_defective_parts(unseen):
            raise UserError(f"{text}. No defective part is left to choose a rule on; give other --data")
        logger.warning(f"{text}. They are left out.")
    return unseen


def _held_out(fold: Path, rule: AcceptanceRule) -> list[Prediction]:
    """The predictions of a fold's model on its defective test images."""
    checkpoint = load_checkpoint(fold)
    test = load_splits(checkpoint.cfg, checkpoint.cfg, fold, quiet=True).splits["test"]
    seen = Seen(signatures=checkpoint.seen["train"]).among(test)  # by a model that it started from
    return _scorer(checkpoint, fold, rule).predict(
        [each for each in compress(test, ~seen) if len(each.boxes)]
    )


def _scorer(checkpoint: Checkpoint, weights: Path, rule: AcceptanceRule) -> Scorer:
    description = description_of(replace(checkpoint, rule=rule), weights, "auto")
    return Scorer(Inspector.around(restore_for_prediction(checkpoint, weights, "auto"), description, weights))


def _seen_in_its_run(weights: Path, checkpoint: Checkpoint, dataset: Dataset) -> tuple[Seen, Seen]:
    """What trained the model, and what chose it. If it keeps no signatures, its own data gives them."""
    stored, signatures = checkpoint.cfg, dict(checkpoint.seen)
    if not signatures and _has_data(stored):
        own = load_splits(stored, stored, weights, quiet=True)
        for role in ("train", "val"):
            seen = seen_by(weights, stored, {}, own, role)
            if seen.unsure and same_folder(dataset.root, own.root):
                raise UserError(
                    f"{weights} trained on {dataset.root}, and nothing tells on which images: put its run's "
                    "splits.json beside it, or give other --data"
                )
            # Then any of them may have been, and none may come back as a copy.
            signatures[role] = signatures_of(chain(*own.splits.values()) if seen.unsure else seen.records)
    trained, chose = (seen_by(weights, stored, signatures, dataset, role) for role in ("train", "val"))
    if not (signatures or trained.records):
        logger.warning(
            f"{weights} keeps no record of its training images, and its data was not found. The rule holds "
            "only if it trained on none of these parts."
        )
    return trained, chose
