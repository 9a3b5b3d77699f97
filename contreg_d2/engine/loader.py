"""Batches of the training stream, shared among ranks and workers."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch.utils.data import DataLoader, Dataset

from contreg_d2.data.records import ImageRecord
from contreg_d2.data.sampling.stream import TrainingStream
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
    return _serve(cfg, build_stream(cfg, records, pipeline, iterations.stop * size, good), requests, device)


def build_extra_loader(cfg: CfgNode, stream: TrainingStream, start: int, device: torch.device) -> DataLoader:
    """Like `build_loader`, the samples that join each batch from the step `start` on, without end."""
    size, rank, ranks = extra_batch_size(cfg), comm.get_rank(), comm.get_world_size()
    requests = ((range(i * size + rank, (i + 1) * size, ranks), math.inf) for i in count(start))
    return _serve(cfg, stream, requests, device)


def extra_batch_size(cfg: CfgNode) -> int:
    """The samples that join a batch, on all ranks together."""
    return cfg.TEACHER.IMS_PER_BATCH or cfg.SOLVER.IMS_PER_BATCH


def _serve(
    cfg: CfgNode, stream: TrainingStream, requests: Iterable[tuple[range, float]], device: torch.device
) -> DataLoader:
    workers, on_gpu, batches = cfg.DATALOADER.NUM_WORKERS, device.type == "cuda", _Batches(stream)
    if workers < 0:
        workers = 4 if on_gpu else 0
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
