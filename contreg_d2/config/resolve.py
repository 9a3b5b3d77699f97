"""Filling in the settings that were left to the data. After that a run's config never changes."""

import logging
from pathlib import Path

from detectron2.config import CfgNode

from contreg_d2.data.dataset.advice import advise
from contreg_d2.data.dataset.intensity import measure_intensity_range
from contreg_d2.data.records import Dataset
from contreg_d2.runtime.images import DEFAULT_MAX_PIXELS

from .keys.model import detector_class
from .stored import undo_derived
from .validation import validate

logger = logging.getLogger(__name__)

# For a tiling mode that the user chose against the advice.
_OTHER_SIZE = {"on": 256, "off": 640}


def checked_copy(cfg: CfgNode) -> CfgNode:
    """A frozen, valid copy of a config that a user made, by `load_config` or by Detectron2's own calls."""
    cfg = cfg.clone()
    cfg.defrost()
    undo_derived(cfg)
    validate(cfg)
    cfg.freeze()
    return cfg


def resolve(cfg: CfgNode, dataset: Dataset, saved: CfgNode | None = None) -> CfgNode:
    """A frozen copy of `cfg` with nothing left to the data.

    Args:
        saved: the config of the run that is being resumed, whose choices stand.
    """
    cfg = cfg.clone()
    cfg.defrost()
    fill_from_data(cfg, dataset)
    cfg.freeze()
    return cfg


def fill_from_data(cfg: CfgNode, dataset: Dataset) -> None:
    """`resolve`, in place. The whole training split decides, so that all fractions of it agree."""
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
    allow_for_crowded_images(cfg, dataset)
    if adapt := getattr(detector_class(cfg), "adapt_config", None):
        adapt(cfg, advice)


def allow_for_crowded_images(cfg: CfgNode, dataset: Dataset) -> None:
    """Raise the cap on detections, in place, if an image has more boxes than it."""
    most = max(len(record.boxes) for records in dataset.splits.values() for record in records)
    if most > cfg.TEST.DETECTIONS_PER_IMAGE:
        cfg.TEST["DETECTIONS_PER_IMAGE"] = 2 * most
        logger.info(f"An image has {most} boxes: TEST.DETECTIONS_PER_IMAGE is raised to {2 * most}.")
