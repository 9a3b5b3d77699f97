"""From a config to the stream of samples that its run trains on."""

import math
from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode

from contreg_d2.data.records import ImageRecord
from contreg_d2.data.sampling.cache import ImageCache
from contreg_d2.data.sampling.stream import Augmentation, SampleSource, TrainingStream, epoch_sources
from contreg_d2.inference.pipeline import Pipeline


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
    augmentation = Augmentation(**{key.lower(): value for key, value in cfg.INPUT.AUGMENT.items()})
    longest_side = None if pipeline.tiled else math.ceil(pipeline.size * augmentation.largest_zoom)
    scale = cfg.INPUT.TILING.SCALE
    return TrainingStream(
        records=records,
        images=ImageCache(
            records,
            pipeline.read,
            longest_side,
            Path(cfg.DATALOADER.CACHE_DIR or cfg.OUTPUT_DIR),
            scale * augmentation.largest_zoom,
            good,
        ),
        good=good,
        subjects=subjects_of(cfg, records, good),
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
