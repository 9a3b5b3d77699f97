"""From a config to its batches: the stream of samples, shared among ranks and workers."""

import math
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from contreg_d2.data.records import ImageRecord
from contreg_d2.data.sampling.stream import (
    Augmentation,
    ImageCache,
    SampleSource,
    TrainingStream,
    epoch_sources,
)
from contreg_d2.files import naming_errors
from contreg_d2.inference.pipeline import Pipeline

from .processes import leave_signals_to_the_trainer
from .schedule import Clock

_OTHER_SEEDS = 2**32  # past every run's own
Batch = list[dict[str, Any]]
_ALIGNMENT = 64
_Place = tuple[int, torch.dtype, tuple[int, ...]]  # first byte, type, shape


def subjects_of(
    cfg: CfgNode, records: list[ImageRecord], good: Sequence[ImageRecord] = ()
) -> list[SampleSource]:
    """What the samples of one epoch show, given the labelled `records` and the `good` parts."""
    return epoch_sources(records, cfg.INPUT.TILING.MODE == "on", cfg.INPUT.TILING.EMPTY_SHARE, bool(good))


def build_stream(
    cfg: CfgNode,
    records: list[ImageRecord],
    pipeline: Pipeline,
    length: int,
    good: Sequence[ImageRecord] = (),
) -> TrainingStream:
    """The run's `length` samples."""
    return _stream(cfg, records, subjects_of(cfg, records, good), pipeline, length, good)


def lesson_stream(
    cfg: CfgNode, records: list[ImageRecord], subjects: list[SampleSource], pipeline: Pipeline
) -> TrainingStream:
    """The samples of a teacher's lesson."""
    return replace(_stream(cfg, records, subjects, pipeline), seed=cfg.SEED + _OTHER_SEEDS)


def unlabelled_stream(cfg: CfgNode, records: Sequence[ImageRecord], pipeline: Pipeline) -> TrainingStream:
    """Samples for the regulariser alone. They are drawn as good parts are, so few are decoded at first."""
    stream = _stream(cfg, [], [SampleSource(good=True)], pipeline, good=records)
    return replace(stream, seed=cfg.SEED + _OTHER_SEEDS, labelled=False)


def _stream(
    cfg: CfgNode,
    records: list[ImageRecord],
    subjects: list[SampleSource],
    pipeline: Pipeline,
    length: int = 0,
    good: Sequence[ImageRecord] = (),
) -> TrainingStream:
    augmentation = Augmentation(**{key.lower(): value for key, value in cfg.INPUT.AUGMENT.items()})
    longest_side = None if pipeline.tiled else math.ceil(pipeline.size * augmentation.largest_zoom)
    scale, folder = cfg.INPUT.TILING.SCALE, Path(cfg.DATALOADER.CACHE_DIR or cfg.OUTPUT_DIR)
    with naming_errors(folder):
        images = ImageCache(
            records, pipeline.read, longest_side, folder, scale * augmentation.largest_zoom, good
        )
    return TrainingStream(
        records=records,
        images=images,
        good=good,
        subjects=subjects,
        size=pipeline.size,
        tiled=pipeline.tiled,
        min_visible=cfg.INPUT.TILING.MIN_VISIBLE,
        augmentation=augmentation,
        length=length,
        seed=cfg.SEED,
        bgr=pipeline.bgr,
        scale=scale,
        outlines=cfg.MODEL.CONTINUITY.REGIONS == "outline",
        masks=cfg.MODEL.MASK_ON,
    )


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


def pack(batch: Any) -> tuple[bytes, Tensor]:
    """The structure of `batch` without its tensors, and the bytes of all of those as one uint8 tensor.

    One block means one file descriptor from a worker, and one copy to a GPU.
    """
    structure = BytesIO()
    packer = _Packer(structure)
    packer.dump(batch)
    block = torch.empty(packer.size, dtype=torch.uint8)
    for start, tensor in packer.placed:
        _part(block, start, tensor.dtype, tensor.shape).copy_(tensor)
    return structure.getvalue(), block


def unpack(structure: bytes, block: Tensor) -> Any:
    """The batch that `pack` was given. Its tensors are views of `block`, on whichever device that is."""
    return _Unpacker(structure, block).load()


class _Packer(pickle.Pickler):
    def __init__(self, structure: BytesIO) -> None:
        super().__init__(structure)
        self.placed: list[tuple[int, Tensor]] = []
        self.size = 0

    def persistent_id(self, value: Any) -> _Place | None:
        if not isinstance(value, Tensor):
            return None
        start = self.size
        self.size += -(-value.nbytes // _ALIGNMENT) * _ALIGNMENT
        self.placed.append((start, value))
        return start, value.dtype, tuple(value.shape)


class _Unpacker(pickle.Unpickler):
    def __init__(self, structure: bytes, block: Tensor) -> None:
        super().__init__(BytesIO(structure))
        self._block = block

    def persistent_load(self, place: _Place) -> Tensor:
        return _part(self._block, *place)


def _part(block: Tensor, start: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return block[start : start + torch.Size(shape).numel() * dtype.itemsize].view(dtype).view(shape)
