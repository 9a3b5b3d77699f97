"""A whole run: data, model, training, and the final evaluation."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.utils import comm

from contreg_d2.config.resolve import checked_copy, resolve
from contreg_d2.config.stored import for_detectron2
from contreg_d2.config.values import with_values
from contreg_d2.data.dataset.splits import train_subset
from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.inference.pipeline import Pipeline
from contreg_d2.modeling.build import build_model, resolve_device
from contreg_d2.runs.checkpoint import load_checkpoint, save_checkpoint
from contreg_d2.runs.folder import RunFolder, RunSummary
from contreg_d2.runs.guards import refuse_foreign_files, refuse_inside_data
from contreg_d2.runtime.windows import tile_grid

from .data import load_data, require_boxes
from .hooks import CollapseWatch, MetricLog, ProgressBar, ResumePoints
from .initial_weights import build_initial_model
from .loader import build_loader
from .precision import mixed_precision_pays
from .sampling import subjects_of
from .schedule import Schedule
from .scoring import log_results, score_dataset
from .trainer import Trainer
from .user_hooks import UserHooks
from .validation import Validation

logger = logging.getLogger(__name__)


def train(cfg: CfgNode, resume: bool = False, hooks: Sequence[HookBase | None] = ()) -> dict[str, Any]:
    """Train into OUTPUT_DIR and return the content of its results.json.

    After Ctrl-C or SIGTERM, this saves and raises KeyboardInterrupt.

    Args:
        cfg: from `load_config`, or from Detectron2's `get_cfg` with `add_contreg_config`. It is not changed.
        resume: go on with an interrupted run, leave a finished one as it is, or start in an empty folder.
        hooks: Detectron2 hooks, which run after the plug-ins' own. They find the losses, the rate and the
            validation scores in `trainer.storage`.
    """
    cfg = checked_copy(cfg)
    device = resolve_device(cfg.MODEL.DEVICE)
    if not cfg.OUTPUT_DIR:
        raise UserError("set OUTPUT_DIR to a folder for the run")
    if cfg.SOLVER.IMS_PER_BATCH % comm.get_world_size():
        raise UserError(f"SOLVER.IMS_PER_BATCH must be a multiple of the {comm.get_world_size()} processes")
    folder = RunFolder(cfg.OUTPUT_DIR)
    if cfg.DATASETS.PATH:
        refuse_inside_data(folder.path, Path(cfg.DATASETS.PATH))
    refuse_foreign_files(folder)
    with folder.claim() if comm.is_main_process() else nullcontext():
        resuming = folder.holds_a_run()
        if resuming and not resume:
            raise UserError(f"{folder.path} already holds a run: choose another OUTPUT_DIR, or pass --resume")
        saved = folder.saved_config() if resuming else None
        if cfg.SEED < 0:
            cfg = with_values(cfg, {"SEED": saved.SEED if saved else int(comm.shared_random_seed())})
        if cfg.SOLVER.AMP.ENABLED is None:
            amp = saved.SOLVER.AMP.ENABLED if saved else all(comm.all_gather(mixed_precision_pays(device)))
            cfg = with_values(cfg, {"SOLVER.AMP.ENABLED": amp})
        dataset = load_data(cfg, folder.saved_splits() if resuming else None)
        require_boxes(dataset.splits["train"], "training split")
        require_boxes(dataset.splits["val"], "validation split")
        cfg = resolve(cfg, dataset, saved)
        if resuming:
            folder.refuse_conflicts(cfg)
        if folder.finished:
            logger.info(f"{folder.path} is finished already.")
            results = folder.read_results()
        else:
            results = _train_and_score(cfg, dataset, folder, UserHooks(cfg, hooks))
        log_results(results)
    return results


def _train_and_score(cfg: CfgNode, dataset: Dataset, folder: RunFolder, hooks: UserHooks) -> dict[str, Any]:
    records = train_subset(dataset.splits["train"], cfg.DATASETS.TRAIN_FRACTION, cfg.SEED)
    require_boxes(records, "subset that DATASETS.TRAIN_FRACTION keeps")
    pipeline = Pipeline.from_config(cfg, dataset.categories)
    validation, watch = Validation(folder, pipeline, dataset.splits["val"]), CollapseWatch()
    trainer = _build_trainer(cfg, dataset, records, pipeline, folder, validation, watch, hooks)
    trainer.run()
    if not trainer.finished:
        logger.info(f"Stopped, and saved at iteration {trainer.done}. Continue with --resume.")
        raise KeyboardInterrupt
    if comm.is_main_process():
        save_checkpoint(trainer.snapshot(validation.state["thresholds"], resumable=False), folder.final)
    comm.synchronize()

    detector = trainer.final_detector
    detector.load_state_dict(load_checkpoint(folder.best).detector)
    results = score_dataset(detector, pipeline, dataset, folder.path, cfg.TEST, validation.best_found)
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


def _build_trainer(
    cfg: CfgNode,
    dataset: Dataset,
    records: list[ImageRecord],
    pipeline: Pipeline,
    folder: RunFolder,
    validation: Validation,
    watch: CollapseWatch,
    hooks: UserHooks,
) -> Trainer:
    """A trainer at the start of the run, or at its last checkpoint."""
    pieces = sum(
        len(tile_grid(record.height, record.width, pipeline.size, pipeline.overlap)) if pipeline.tiled else 1
        for record in dataset.splits["val"]
    )
    schedule = Schedule.from_config(cfg, len(subjects_of(cfg, records)), pieces)
    latest = load_checkpoint(folder.checkpoints()[-1]) if folder.checkpoints() else None
    if latest is not None and latest.categories != dataset.categories:
        raise UserError(f"cannot resume {folder.path}: the data's classes have changed")
    done = latest.training["done"] if latest else 0
    torch.manual_seed(cfg.SEED)
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    model = build_model(cfg, pretrained=False) if latest else build_initial_model(cfg, dataset.categories)
    device = next(model.parameters()).device
    loader = build_loader(cfg, records, pipeline, range(done, schedule.length), device)
    shown = "in tiles of" if pipeline.tiled else "resized to"
    logger.info(
        f"Training on {len(records)} images, {shown} {pipeline.size} px, "
        f"for {schedule.length} iterations ({schedule.length / schedule.epoch:.1f} epochs) on {device}"
        f"{' in bfloat16' if cfg.SOLVER.AMP.ENABLED else ''}, "
        f"{f'from iteration {done}, ' if done else ''}into {folder.path}."
    )
    trainer = Trainer(cfg, model, loader, schedule, dataset.categories)
    trainer.register_hooks([validation, watch, hooks])
    if comm.is_main_process():
        folder.begin(for_detectron2(cfg, device=device.type, iterations=schedule.length), dataset)
        trainer.register_hooks(
            [MetricLog(folder), ResumePoints(folder, validation), ProgressBar(done, schedule.length)]
        )
    if latest:
        trainer.restore(latest)
    return trainer
