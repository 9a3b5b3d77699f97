"""Batches of the training stream, shared among ranks and workers."""

from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch.utils.data import DataLoader, Dataset

from contreg_d2.data.records import ImageRecord
from contreg_d2.files import naming_errors
from contreg_d2.inference.pipeline import Pipeline

from .clock import Clock
from .packing import pack, unpack
from .sampling import build_stream
from .signals import leave_signals_to_the_trainer

Batch = list[dict[str, Any]]


def build_loader(
    cfg: CfgNode,
    records: list[ImageRecord],
    pipeline: Pipeline,
    iterations: range,
    device: torch.device,
    clock: Clock | None = None,
    good: Sequence[ImageRecord] = (),
) -> DataLoader:
    """This rank's share of each batch, as a list of Detectron2 inputs whose tensors are on `device`.

    Args:
        iterations: the steps to serve, which end where the run does.
        clock: under a time budget, it says where the run ends, and the batches go on until then.
        good: defect-free parts to draw on, beside `records`.
    """
    size = cfg.SOLVER.IMS_PER_BATCH
    rank, ranks = comm.get_rank(), comm.get_world_size()
    timed = clock if clock and clock.schedule.seconds else None
    requests = (
        (
            range(i * size + rank, (i + 1) * size, ranks),
            size * (timed.even_length if timed else iterations.stop),
        )
        for i in (count(iterations.start) if timed else iterations)
    )
    workers, on_gpu = cfg.DATALOADER.NUM_WORKERS, device.type == "cuda"
    if workers < 0:
        workers = 4 if on_gpu else 0
    with naming_errors(Path(cfg.DATALOADER.CACHE_DIR or cfg.OUTPUT_DIR)):
        batches = _Batches(build_stream(cfg, records, pipeline, iterations.stop * size, good))
    if not (workers or on_gpu):
        return DataLoader(batches, batch_size=None, sampler=requests, collate_fn=list)
    return _PackedLoader(
        device,
        batches,
        sampler=requests,
        num_workers=workers,
        pin_memory=on_gpu,
        # Workers reach the nameless cache file only by inheriting it.
        multiprocessing_context="fork" if workers else None,
        worker_init_fn=leave_signals_to_the_trainer,
    )


class _Batches(Dataset):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getitem__(self, request: tuple[range, float]) -> Batch:
        # The run's length says when mosaic closes, and a worker has no other way to hear of a new one.
        indices, self._stream.length = request
        return [self._stream[index] for index in indices]


class _PackedLoader(DataLoader):
    def __init__(self, device: torch.device, batches: _Batches, **options: Any) -> None:
        super().__init__(batches, batch_size=None, collate_fn=pack, **options)
        self._device = device

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        for structure, block in super().__iter__():
            yield unpack(structure, block.to(self._device, non_blocking=True))
