"""A whole run: data, model, training, and the final evaluation."""

import logging
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.utils import comm

from contreg_d2.config.datasets import load_data, require_boxes
from contreg_d2.config.resolve import checked_copy, resolve
from contreg_d2.config.stored import for_detectron2
from contreg_d2.data.dataset.fingerprint import Fingerprint, fingerprint
from contreg_d2.data.dataset.splits import train_subset
from contreg_d2.data.records import Dataset
from contreg_d2.errors import UserError
from contreg_d2.evaluation.calibration import RuleSettings, choose_rule, require_parts
from contreg_d2.evaluation.joining import NoNormalSurface
from contreg_d2.evaluation.parts import Prediction, count_defective_parts
from contreg_d2.inference.pipeline import Pipeline, description_of
from contreg_d2.modeling import build_model
from contreg_d2.modeling.devices import mixed_precision_pays, resolve_device, training_device
from contreg_d2.runs.checkpoint import Checkpoint, save_checkpoint
from contreg_d2.runs.folder import RunFolder, RunSummary, refuse_foreign_files, refuse_inside_data
from contreg_d2.runtime.detections import with_category
from contreg_d2.runtime.inspector import Inspector
from contreg_d2.runtime.surface import UNKNOWN
from contreg_d2.schema.keys import DATA_FOLDERS, needs_boxes
from contreg_d2.schema.values import value_of, with_values
from contreg_d2.scoring.labelled import Seen, signatures_of, training_frames, with_model_classes
from contreg_d2.scoring.scorer import log_results, score_dataset
from contreg_d2.scoring.surfacing import with_surface
from contreg_d2.surface.model import SurfaceModel

from .building import build_trainer, own_checkpoint
from .forecast import Forecast
from .hooks import CollapseWatch, MetricLog, ProgressBar, UnassignedWatch, UserHooks
from .resuming import ResumePoints, latest_resume_point, refuse_changed_data
from .teacher import Teacher
from .trainer import Diverged, Trainer
from .validation import Validation

logger = logging.getLogger(__name__)


def train(cfg: CfgNode, resume: bool = False, hooks: Sequence[HookBase | None] = ()) -> dict[str, Any]:
    """Train into OUTPUT_DIR and return the content of its results.json.

    After Ctrl-C, SIGTERM or a scheduler's warning, this saves and raises KeyboardInterrupt.

    Args:
        cfg: from `load_config`, or from Detectron2's `get_cfg` with `add_contreg_config`. It is not changed.
        resume: go on with an interrupted run, leave a finished one as it is, or start in an empty folder.
        hooks: Detectron2 hooks, which run after the plug-ins' own. They find the losses, the rate and the
            validation scores in `trainer.storage`.
    """
    cfg = checked_copy(cfg)
    device, folder = training_device(cfg.MODEL.DEVICE), _folder_for(cfg)
    for key in ("SOLVER.IMS_PER_BATCH", "TEACHER.IMS_PER_BATCH"):
        if value_of(cfg, key) % comm.get_world_size():
            raise UserError(f"{key} must be a multiple of the {comm.get_world_size()} processes")
    with folder.claim() if comm.is_main_process() else nullcontext():
        resuming = folder.holds_a_run()
        if resuming and not resume:
            raise UserError(f"{folder.path} already holds a run: choose another OUTPUT_DIR, or pass --resume")
        saved = folder.saved_config() if resuming else None
        cfg = _with_seed_and_precision(cfg, device, saved)
        dataset = load_data(cfg, *(folder.saved_data() if resuming else folder.given_data()), training=True)
        if needs_boxes(cfg):
            require_boxes(dataset.splits["train"], "training split")
            require_boxes(dataset.splits["val"], "validation split")
        start = None if folder.finished or folder.checkpoints() else own_checkpoint(cfg.MODEL.WEIGHTS)
        cfg, digests = resolve(cfg, dataset, saved, start.cfg if start else None), fingerprint(dataset)
        if resuming:
            folder.refuse_conflicts(cfg)
            refuse_changed_data(folder, digests)
        if folder.finished:
            logger.info(f"{folder.path} is finished already.")
            results = folder.read_results()
        elif not needs_boxes(cfg):
            results = _fit_and_score(cfg, dataset, digests, folder)
        else:
            results = _train_and_score(cfg, dataset, digests, folder, UserHooks(cfg, hooks), start)
        log_results(results)
    return results


def _folder_for(cfg: CfgNode) -> RunFolder:
    if not cfg.OUTPUT_DIR:
        raise UserError("set OUTPUT_DIR to a folder for the run")
    folder = RunFolder(cfg.OUTPUT_DIR)
    for data in filter(None, (value_of(cfg, key) for key in DATA_FOLDERS)):
        refuse_inside_data(folder.path, Path(data))
    refuse_foreign_files(folder)
    return folder


def _with_seed_and_precision(cfg: CfgNode, device: torch.device, saved: CfgNode | None) -> CfgNode:
    if cfg.SEED < 0:
        cfg = with_values(cfg, {"SEED": saved.SEED if saved else int(comm.shared_random_seed())})
    if cfg.SOLVER.AMP.ENABLED is None:
        amp = saved.SOLVER.AMP.ENABLED if saved else all(comm.all_gather(mixed_precision_pays(device)))
        cfg = with_values(cfg, {"SOLVER.AMP.ENABLED": amp})
    return cfg


def _train_and_score(
    cfg: CfgNode,
    dataset: Dataset,
    digests: Fingerprint,
    folder: RunFolder,
    hooks: UserHooks,
    start: Checkpoint | None,
) -> dict[str, Any]:
    records = train_subset(dataset.splits["train"], cfg.DATASETS.TRAIN_FRACTION, cfg.SEED)
    require_boxes(records, "subset that DATASETS.TRAIN_FRACTION keeps")
    pipeline = Pipeline.from_config(cfg, dataset.categories)
    surface = SurfaceModel.unfitted(cfg) if cfg.MODEL.SURFACE.ENABLED else None  # any error comes now
    latest = latest_resume_point(folder, dataset.categories)
    trainer = build_trainer(cfg, dataset, records, pipeline, latest, start)
    seen = _seen_in_training(cfg, dataset, latest, start)
    trained = Seen(dataset.splits["train"], seen["train"])
    validation, watch = Validation(folder, pipeline, dataset.splits["val"], trained, seen), CollapseWatch()
    forecast = Forecast(pipeline, dataset.splits["val"])
    teacher = Teacher(cfg, dataset, records, pipeline)
    trainer.register_hooks([forecast, teacher, validation, watch, UnassignedWatch(), hooks])
    trainer.reads_every_step |= bool(hooks.hooks)
    if comm.is_main_process():
        trainer.frames = training_frames(dataset, pipeline)
        length, done = trainer.schedule.length, latest.training["done"] if latest else 0
        folder.begin(for_detectron2(cfg, device=trainer.device.type, iterations=length), dataset, digests)
        trainer.register_hooks(
            [MetricLog(folder), ResumePoints(folder, validation), ProgressBar(done, length)]
        )
    trainer.frames = comm.all_gather(trainer.frames)[0]
    if latest:
        trainer.restore(latest)
    del latest
    _run_to_the_end(trainer, folder)
    if comm.is_main_process():
        save_checkpoint(validation.checkpoint(resumable=False), folder.final)
    comm.synchronize()

    best, on_val = validation.restore_best()
    if surface and best.rule:
        try:
            best, on_val = with_surface(best, trainer.final_detector, surface, dataset, records, trained)
        except NoNormalSurface as error:
            logger.warning(f"The model gets no surface model: {error}.")
        if comm.is_main_process():
            save_checkpoint(best, folder.best)
    results = _score(best, trainer.final_detector, dataset, folder, trained, on_val)
    if comm.is_main_process():
        summary = RunSummary(
            categories=dataset.categories,
            train_images=len(records),
            iterations=trainer.done,
            best_iteration=validation.state["best_at"],
            train_seconds=trainer.seconds,
            collapsed=watch.state["collapsed"],
        )
        folder.finish(summary, results)
    return results


def _fit_and_score(cfg: CfgNode, dataset: Dataset, digests: Fingerprint, folder: RunFolder) -> dict[str, Any]:
    """A run of the surface model alone. It has no steps, so a stopped one starts again."""
    started, categories, surface = time.perf_counter(), with_category([], UNKNOWN), SurfaceModel.unfitted(cfg)
    settings, pipeline = RuleSettings.from_config(cfg, [UNKNOWN]), Pipeline.from_config(cfg, categories)
    if settings.escape_rate:
        require_parts(count_defective_parts(dataset.splits["val"]), settings.escape_rate, "val")
    if comm.is_main_process():
        folder.begin(
            for_detectron2(cfg, device=resolve_device(cfg.MODEL.DEVICE).type, iterations=0), dataset, digests
        )
    dataset, seen = (
        with_model_classes(dataset, categories, folder.best),
        _seen_in_training(cfg, dataset, None, None),
    )
    records = train_subset(dataset.splits["train"], cfg.DATASETS.TRAIN_FRACTION, cfg.SEED)
    rule, frames = choose_rule(settings, 1.0, None, [UNKNOWN]), training_frames(dataset, pipeline)
    bare = Checkpoint(cfg, categories, {}, 1.0, 1.0, rule=rule, frames=frames, seen=seen)
    detector, trained = build_model(cfg), Seen(dataset.splits["train"], seen["train"])
    best, on_val = with_surface(bare, detector, surface, dataset, records, trained)
    seconds = time.perf_counter() - started
    if comm.is_main_process():
        save_checkpoint(best, folder.best)
    results = _score(best, detector, dataset, folder, trained, on_val)
    if comm.is_main_process():
        folder.metrics.touch()
        folder.finish(RunSummary(categories, len(records), 0, 0, seconds, []), results)
    return results


def _score(
    best: Checkpoint,
    detector: torch.nn.Module,
    dataset: Dataset,
    folder: RunFolder,
    trained: Seen,
    on_val: Sequence[Prediction],
) -> dict[str, Any]:
    inspector = Inspector.around(
        detector, description_of(best, folder.best, best.cfg.MODEL.DEVICE), folder.best
    )
    return score_dataset(inspector, dataset, folder.path, best.cfg.TEST, trained, on_val)


def _seen_in_training(
    cfg: CfgNode, dataset: Dataset, latest: Checkpoint | None, start: Checkpoint | None
) -> dict[str, np.ndarray]:
    """`Checkpoint.seen` for this run, with what the model that it starts from had seen."""
    start = latest or start
    if start and start.rule and not latest:
        logger.info(
            f"The rule of {cfg.MODEL.WEIGHTS} is for its weights, so this run chooses its own on val."
        )
    earlier = start.seen if start else {}
    defective = {split: [r for r in dataset.splits[split] if len(r.boxes)] for split in ("train", "val")}
    defective["train"] += dataset.unlabelled
    return {split: signatures_of(records, earlier.get(split, ())) for split, records in defective.items()}


def _run_to_the_end(trainer: Trainer, folder: RunFolder) -> None:
    try:
        trainer.run()
    except Diverged as error:
        kept = [path.name for path in (folder.best, *folder.checkpoints()[-1:]) if path.exists()]
        raise UserError(f"{error} Kept from before: {', '.join(kept)}." if kept else str(error)) from error
    if not trainer.finished:
        comm.synchronize()  # or a launcher would end the first rank while it saves
        logger.info(f"Stopped, and saved at iteration {trainer.done}. Continue with --resume.")
        raise KeyboardInterrupt
