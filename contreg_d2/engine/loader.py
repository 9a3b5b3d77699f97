"""Batches of the training stream, shared among ranks and workers."""

import os

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch.utils.data import DataLoader

from contreg_d2.data.records import ImageRecord
from contreg_d2.inference.pipeline import Pipeline

from .sampling import build_stream


def build_loader(
    cfg: CfgNode, records: list[ImageRecord], pipeline: Pipeline, iterations: range, device: torch.device
) -> DataLoader:
    """This rank's share of each batch in `iterations`, which end where the run does."""
    batch = cfg.SOLVER.IMS_PER_BATCH
    stream = build_stream(cfg, records, pipeline, iterations.stop * batch)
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
