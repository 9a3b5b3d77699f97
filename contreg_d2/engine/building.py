"""Puts a trainer together from a resolved config: at the start of its run, or at its last resume point."""

import logging

import torch
from detectron2.config import CfgNode

from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.inference.pipeline import Pipeline
from contreg_d2.modeling.build import build_model
from contreg_d2.runs.checkpoint import Checkpoint

from .clock import Clock
from .forecast import count_pieces
from .initial_weights import build_initial_model
from .loader import build_loader
from .sampling import subjects_of
from .schedule import Schedule
from .trainer import Trainer

logger = logging.getLogger(__name__)


def build_trainer(
    cfg: CfgNode, dataset: Dataset, records: list[ImageRecord], pipeline: Pipeline, latest: Checkpoint | None
) -> Trainer:
    """A trainer without hooks.

    Args:
        records: the images of the training split that the run learns from.
        latest: a resume point. The batches start after it, and the caller restores it.
    """
    scored_last = [*dataset.splits["test"], *dataset.good.get("val", ()), *dataset.good.get("test", ())]
    pieces = (count_pieces(images, pipeline) for images in (dataset.splits["val"], scored_last))
    good = dataset.good.get("train", [])
    schedule = Schedule.from_config(cfg, len(subjects_of(cfg, records, good)), *pieces)
    done, clock = latest.training["done"] if latest else 0, Clock(schedule)
    torch.manual_seed(cfg.SEED)
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    model = build_model(cfg, pretrained=False) if latest else build_initial_model(cfg, dataset.categories)
    device = next(model.parameters()).device
    loader = build_loader(cfg, records, pipeline, range(done, schedule.length), device, clock, good)
    trainer = Trainer(cfg, model, loader, schedule, dataset.categories, clock)

    shown = "in tiles of" if pipeline.tiled else "resized to"
    length = f"{schedule.length} iterations ({schedule.length / schedule.epoch:.1f} epochs)"
    if schedule.seconds:
        length = f"{cfg.SOLVER.MAX_MINUTES:g} minutes" + (f" or {length}" if schedule.capped else "")
    precision = f" in {str(trainer.dtype).removeprefix('torch.')}" if cfg.SOLVER.AMP.ENABLED else ""
    logger.info(
        f"Training on {len(records)} images, {shown} {pipeline.size} px, for {length} on {device}"
        f"{precision}, {f'from iteration {done}, ' if done else ''}into {cfg.OUTPUT_DIR}."
    )
    return trainer
