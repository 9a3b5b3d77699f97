"""From a config to its data."""

import logging
from collections.abc import Mapping

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from contreg_d2.data.dataset.bare import with_good_parts, with_unlabelled
from contreg_d2.data.dataset.catalog import load_registered
from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.plugins import require_plugins
from contreg_d2.runtime.imaging.images import DEFAULT_MAX_PIXELS
from contreg_d2.schema.keys import chosen_fold, needs_boxes, read_options

logger = logging.getLogger(__name__)


def load_data(
    cfg: CfgNode,
    saved_splits: Mapping[str, list[str]] | None,
    saved_digests: Mapping[str, str] | None = None,
    *,
    quiet: bool = False,
    training: bool = False,
) -> Dataset:
    """The data that a config names, with its good parts and, for `training`, its unlabelled images.

    `saved_splits` is as for `load_dataset`. With its `saved_digests`, a run keeps its other images too.
    """
    keys = cfg.DATASETS
    good_digest, unlabelled_digest = ((saved_digests or {}).get(part, "") for part in ("good", "unlabelled"))
    max_pixels = keys.MAX_PIXELS or DEFAULT_MAX_PIXELS
    if bool(keys.PATH) == bool(keys.TRAIN or keys.TEST):
        raise UserError(
            "set DATASETS.PATH to a folder of labelled images, or DATASETS.TRAIN and TEST to registered sets"
        )
    if not all(name in DatasetCatalog for name in (*keys.TRAIN, *keys.TEST)):
        require_plugins(map(str, keys.PLUGINS))
    if keys.PATH:
        dataset = load_dataset(
            keys.PATH,
            format=keys.FORMAT,
            group_pattern=keys.GROUP_PATTERN,
            max_pixels=max_pixels,
            saved_splits=saved_splits,
            options=read_options(cfg),
            good=keys.GOOD,
            fold=chosen_fold(cfg),
            good_digest=good_digest,
            needs_boxes=needs_boxes(cfg),
        )
    else:
        dataset = load_registered(
            keys.TRAIN, keys.TEST, max_pixels, keys.CROWD_AS_TARGETS, keys.GROUP_PATTERN
        )
        if keys.GOOD:
            dataset = with_good_parts(dataset, keys.GOOD, keys.GROUP_PATTERN, max_pixels, None, good_digest)
    if training and keys.UNLABELLED:
        dataset = with_unlabelled(dataset, keys.UNLABELLED, keys.GROUP_PATTERN, max_pixels, unlabelled_digest)
    if quiet:
        return dataset
    counts = ", ".join(f"{split} {len(records)}" for split, records in dataset.splits.items())
    logger.info(f"Data: {len(dataset.categories)} classes; images in {counts}.")
    if dataset.good:
        counts = ", ".join(f"{split} {len(records)}" for split, records in dataset.good.items())
        logger.info(f"Good parts: {counts}.")
    if dataset.unlabelled:
        logger.info(f"Unlabelled images: {len(dataset.unlabelled)}.")
    for note in dataset.notes:
        logger.info(f"  {note}")
    return dataset


def require_boxes(records: list[ImageRecord], part: str) -> None:
    """Refuse records without a target. `part` names them in the message, as in "train split"."""
    if all(record.crowd.all() for record in records):
        remedy = "label more, or split the data otherwise"
        if crowds := sum(len(record.crowd) for record in records):
            remedy = f"its {crowds:,} marked iscrowd count only with DATASETS.CROWD_AS_TARGETS True"
        raise UserError(f"the {part} has no boxes, in {len(records)} images; {remedy}")
