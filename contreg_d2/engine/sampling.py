"""From a config to the stream of samples that its run trains on."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from detectron2.config import CfgNode

from contreg_d2.data.records import ImageRecord
from contreg_d2.data.sampling.cache import ImageCache
from contreg_d2.data.sampling.stream import Augmentation, SampleSource, TrainingStream, epoch_sources
from contreg_d2.files import naming_errors
from contreg_d2.inference.pipeline import Pipeline

_OTHER_SEEDS = 2**32  # past every run's own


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
    )
