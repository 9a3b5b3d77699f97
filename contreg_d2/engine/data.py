"""From a config to its data, and from the data back to the settings that were left to it."""

import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch.utils.data import DataLoader

from contreg_d2.data.advice import advise
from contreg_d2.data.cache import ImageCache
from contreg_d2.data.catalog import load_registered
from contreg_d2.data.folder import load_dataset
from contreg_d2.data.images import DEFAULT_MAX_PIXELS, measure_intensity_range
from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.data.stream import Augmentation, Subject, TrainingStream, epoch_subjects
from contreg_d2.errors import UserError
from contreg_d2.inference.pipeline import Pipeline

logger = logging.getLogger(__name__)


def load_data(cfg: CfgNode, saved_splits: Mapping[str, list[str]] | None) -> Dataset:
    keys = cfg.DATASETS
    max_pixels = keys.MAX_PIXELS or DEFAULT_MAX_PIXELS
    if bool(keys.PATH) == bool(keys.TRAIN or keys.TEST):
        raise UserError(
            "set DATASETS.PATH to a folder of labelled images, or DATASETS.TRAIN and TEST to registered sets"
        )
    if keys.PATH:
        dataset = load_dataset(
            keys.PATH,
            format=keys.FORMAT,
            group_pattern=keys.GROUP_PATTERN,
            max_pixels=max_pixels,
            saved_splits=saved_splits,
        )
    else:
        dataset = load_registered(keys.TRAIN, keys.TEST, max_pixels)
    counts = ", ".join(f"{split} {len(records)}" for split, records in dataset.splits.items())
    logger.info(f"Data: {len(dataset.categories)} classes; images in {counts}.")
    for note in dataset.notes:
        logger.info(f"  {note}")
    return dataset


def require_boxes(records: list[ImageRecord], part: str) -> None:
    if all(record.crowd.all() for record in records):
        raise UserError(
            f"the {part} has no boxes, in {len(records)} images; label more, or split the data otherwise"
        )


def settle_config(cfg: CfgNode, dataset: Dataset) -> None:
    """Fill in what was left to the data. The whole training split decides, so all fractions agree."""
    advice = advise(dataset.splits["train"])
    tiling = cfg.INPUT.TILING
    if tiling.MODE == "auto":
        # A size that the user chose says how large a whole image should be.
        tiling.MODE = "on" if advice.tiled and not cfg.INPUT.SIZE else "off"
        if advice.tiled and cfg.INPUT.SIZE:
            logger.warning("The defects are small for whole images: consider INPUT.TILING.MODE on.")
    if not cfg.INPUT.SIZE:
        cfg.INPUT.SIZE = advice.size if advice.tiled == (tiling.MODE == "on") else _OTHER_SIZE[tiling.MODE]
    if not cfg.INPUT.INTENSITY_RANGE:
        max_pixels = cfg.DATASETS.MAX_PIXELS or DEFAULT_MAX_PIXELS
        cfg.INPUT.INTENSITY_RANGE = [
            float(v) for v in measure_intensity_range(dataset.splits["train"], max_pixels) or ()
        ]
    if cfg.DATASETS.PATH:
        cfg.DATASETS.PATH = str(Path(cfg.DATASETS.PATH).resolve())
    cfg.MODEL.NUM_CLASSES = len(dataset.categories)
    cfg.MODEL.DETR.NUM_QUERIES = cfg.MODEL.DETR.NUM_QUERIES or advice.queries
    allow_for_crowded_images(cfg, dataset)


# For a tiling mode that the user chose against the advice.
_OTHER_SIZE = {"on": 256, "off": 640}


def allow_for_crowded_images(cfg: CfgNode, dataset: Dataset) -> None:
    most = max(len(record.boxes) for records in dataset.splits.values() for record in records)
    if most > cfg.TEST.DETECTIONS_PER_IMAGE:
        cfg.TEST.DETECTIONS_PER_IMAGE = 2 * most
        logger.info(f"An image has {most} boxes: TEST.DETECTIONS_PER_IMAGE is raised to {2 * most}.")
    names = (cfg.MODEL.META_ARCHITECTURE, cfg.MODEL.CONTINUITY.DETECTOR)
    queries = cfg.MODEL.DETR.NUM_QUERIES
    if (
        most > queries
        and cfg.INPUT.TILING.MODE == "off"
        and "detr" in names[names[0] == "ContinuityDetector"].lower()
    ):
        logger.warning(f"An image has {most} boxes, more than the {queries} of MODEL.DETR.NUM_QUERIES.")


def subjects_of(cfg: CfgNode, records: list[ImageRecord]) -> list[Subject]:
    return epoch_subjects(records, cfg.INPUT.TILING.MODE == "on", cfg.INPUT.TILING.EMPTY_SHARE)


def build_loader(
    cfg: CfgNode, records: list[ImageRecord], pipeline: Pipeline, iterations: range, device: torch.device
) -> DataLoader:
    """This rank's share of each batch in `iterations`, which end where the run does."""
    augmentation = Augmentation(**{key.lower(): value for key, value in cfg.INPUT.AUGMENT.items()})
    longest_side = None if pipeline.tiled else math.ceil(pipeline.size * augmentation.largest_zoom)
    batch = cfg.SOLVER.IMS_PER_BATCH
    stream = TrainingStream(
        records=records,
        images=ImageCache(
            records, pipeline.read, longest_side, Path(cfg.DATALOADER.CACHE_DIR or cfg.OUTPUT_DIR)
        ),
        subjects=subjects_of(cfg, records),
        size=pipeline.size,
        tiled=pipeline.tiled,
        min_visible=cfg.INPUT.TILING.MIN_VISIBLE,
        augmentation=augmentation,
        length=iterations.stop * batch,
        seed=cfg.SEED,
        bgr=pipeline.bgr,
    )
    rank, ranks = comm.get_rank(), comm.get_world_size()
    workers = cfg.DATALOADER.NUM_WORKERS
    if workers < 0:
        workers = 4 if device.type == "cuda" else 0
    return DataLoader(
        stream,  # type: ignore[arg-type]
        batch_sampler=(list(range(i * batch + rank, (i + 1) * batch, ranks)) for i in iterations),
        collate_fn=list,
        num_workers=workers,
        # Workers reach the nameless cache file only by inheriting it.
        multiprocessing_context="fork" if workers else None,
        worker_init_fn=_leave_signals_to_the_trainer,
    )


def _leave_signals_to_the_trainer(worker: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach the whole process group, and the trainer must live to save."""
    os.setpgrp()
