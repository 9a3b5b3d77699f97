"""Filling in the settings that were left to the data. After that a run's config never changes."""

import logging
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from detectron2.config import CfgNode
from detectron2.modeling import BACKBONE_REGISTRY

from contreg_d2.data.dataset.advice import (
    Advice,
    advise,
    direction_tells_classes,
    measure_edge_width,
    measure_intensity_range,
    sizes_are_alike,
)
from contreg_d2.data.formats.registry import FORMAT_REGISTRY
from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.modeling.weights.hub import note_download, with_commits
from contreg_d2.plugins import DATA_SET_PLUGINS, plugin_of
from contreg_d2.runtime.imaging.images import DEFAULT_MAX_PIXELS
from contreg_d2.schema.keys import (
    CONFIG_VERSION,
    DATA_FOLDERS,
    IMAGENET_MEAN,
    IMAGENET_STD,
    detector_class,
    needs_boxes,
    validate,
)
from contreg_d2.schema.values import flatten, with_values

from .stored import undo_derived
from .upgrade import for_resuming
from .zoo import adopt_recipe, follow_input_keys, refuse_unmarked_recipe

logger = logging.getLogger(__name__)

_WINDOW = 1024
_SURFACE_SIDES = (224, 672)  # of a square with the image's area: at least, and at most without boxes
_LEAST_SURFACE_SCALE = 0.25
_QUARTER_TURN = 0.25
_CLOSE_SCALE = 0.35
_FEW_BOXES = 1000  # with more, a turn costs more than it teaches, since direction is a clue too


def checked_copy(cfg: CfgNode) -> CfgNode:
    """A frozen, valid copy of a config that a user made, by `load_config` or by Detectron2's own calls."""
    cfg = cfg.clone()
    cfg.defrost()
    undo_derived(cfg)
    adopt_recipe(cfg)
    validate(cfg)
    return with_values(cfg, {"CONTREG_VERSION": CONFIG_VERSION})


def resolve(
    cfg: CfgNode, dataset: Dataset, saved: CfgNode | None = None, start: CfgNode | None = None
) -> CfgNode:
    """A frozen copy of `cfg` with nothing left to the data.

    Args:
        saved: the config of the run that is being resumed. What was chosen for it stands.
        start: the config of the checkpoint to fine-tune. Its scale, tiling and levels stand, unless
            only parts of it are loaded.
    """
    resolved = cfg.clone()
    resolved.defrost()
    earlier = saved or (None if cfg.MODEL.WEIGHTS_PARTS else start)
    fill_from_data(resolved, dataset, earlier)
    usual = (list(cfg.MODEL.PIXEL_MEAN), list(cfg.MODEL.PIXEL_STD)) == (IMAGENET_MEAN, IMAGENET_STD)
    if usual and (theirs := saved or start):
        resolved.MODEL.PIXEL_MEAN, resolved.MODEL.PIXEL_STD = theirs.MODEL.PIXEL_MEAN, theirs.MODEL.PIXEL_STD
        if cfg.INPUT.FORMAT == "RGB":
            resolved.INPUT.FORMAT = theirs.INPUT.FORMAT
    if saved is None:
        refuse_unmarked_recipe(cfg)
        return with_values(resolved, {})
    given, stored = dict(flatten(cfg)), dict(flatten(saved))
    chosen = [key for key, value in flatten(resolved) if value != given[key] and key not in DATA_FOLDERS]
    return for_resuming(with_values(resolved, {key: stored[key] for key in chosen}), saved)


def fill_from_data(cfg: CfgNode, dataset: Dataset, earlier: CfgNode | None = None) -> None:
    """`resolve`, in place. The whole training split decides the input, so all fractions of it agree."""
    if earlier is not None:
        _keep_input_of(earlier, cfg)
    follow_input_keys(cfg, dataset.splits["train"])
    if not cfg.INPUT.INTENSITY_RANGE:
        measured = measure_intensity_range(dataset.splits["train"], _max_pixels(cfg))
        kept = earlier.INPUT.INTENSITY_RANGE if measured and earlier is not None else ()
        cfg.INPUT.INTENSITY_RANGE = [float(value) for value in kept or measured or ()]
    advice = _choose_input(cfg, dataset.splits["train"])
    _choose_augmentation(cfg, dataset.splits["train"])
    for folder in filter(cfg.DATASETS.get, (key.removeprefix("DATASETS.") for key in DATA_FOLDERS)):
        cfg.DATASETS[folder] = str(Path(cfg.DATASETS[folder]).expanduser().resolve())
    if cfg.MODEL.CONTINUITY.REGIONS == "outline" and not any(r.outlines for r in dataset.splits["train"]):
        logger.warning(
            "MODEL.CONTINUITY.REGIONS is outline, but the labels have only boxes, which serve instead."
        )
    if cfg.MODEL.MASK_ON:
        _require_shapes(dataset)
    cfg.MODEL.NUM_CLASSES = len(dataset.categories) if needs_boxes(cfg) else 1
    if cfg.MODEL.SURFACE.ENABLED:
        resolve_surface(cfg, dataset.splits["train"])
    allow_for_crowded_images(cfg, dataset)
    detector, backbone = detector_class(cfg), BACKBONE_REGISTRY.get(cfg.MODEL.BACKBONE.NAME)
    if hasattr(backbone, "adapt_config"):
        backbone.adapt_config(cfg)
    if earlier is not None and hasattr(detector, "inherit_config"):
        detector.inherit_config(cfg, earlier)
    if hasattr(detector, "adapt_config"):
        detector.adapt_config(cfg, advice)
    cfg.MODEL.REVISIONS = with_commits(cfg.MODEL.REVISIONS) if earlier is None else earlier.MODEL.REVISIONS
    cfg.DATASETS.PLUGINS = _plugins_of_data(cfg, dataset)


def _max_pixels(cfg: CfgNode) -> int:
    return cfg.DATASETS.MAX_PIXELS or DEFAULT_MAX_PIXELS


def _plugins_of_data(cfg: CfgNode, dataset: Dataset) -> list[str]:
    """Those that registered its sets, or its format."""
    if dataset.format in FORMAT_REGISTRY:
        return list(filter(None, [plugin_of(FORMAT_REGISTRY[dataset.format].read)]))
    names = (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST)
    return sorted({DATA_SET_PLUGINS[name] for name in names if name in DATA_SET_PLUGINS})


def _require_shapes(dataset: Dataset) -> None:
    shaped = {
        label
        for record in dataset.splits["train"]
        for label, crowd, outline in zip(record.classes, record.crowd, record.outlines or [], strict=False)
        if outline and not crowd
    }
    if not shaped:
        raise UserError(
            f"MODEL.MASK_ON needs polygons or masks, but the training labels of {dataset.root} have only "
            "boxes; label the shapes of some defects, or set MODEL.MASK_ON False"
        )
    if bare := [each.name for label, each in enumerate(dataset.categories) if label not in shaped]:
        logger.warning(f"No training label gives the shape of {', '.join(bare)}: each mask will be its box.")


def resolve_surface(cfg: CfgNode, records: list[ImageRecord]) -> None:
    """Choose MODEL.SURFACE.SCALE in place: that at which the detector sees the boxes, if there are any."""
    note_download(cfg, cfg.MODEL.SURFACE.WEIGHTS)
    if cfg.MODEL.SURFACE.SCALE:
        return
    side = median(math.sqrt(record.width * record.height) for record in records)
    if all(record.crowd.all() for record in records):
        scale = min(max(_SURFACE_SIDES[1] / side, _LEAST_SURFACE_SCALE), 1.0)
        if scale < 1:
            logger.warning(
                f"No box tells how small a defect can be, so images are shrunk to {scale:.2g} of their size. "
                f"For defects under about {5 / scale:.0f} px, raise MODEL.SURFACE.SCALE."
            )
    elif cfg.INPUT.TILING.MODE == "on":
        scale = cfg.INPUT.TILING.SCALE
    else:
        scale = cfg.INPUT.SIZE / median(max(record.width, record.height) for record in records)
    cfg.MODEL.SURFACE.SCALE = round(min(max(scale, _SURFACE_SIDES[0] / side), 8.0), 3)


def _keep_input_of(earlier: CfgNode, cfg: CfgNode) -> None:
    """Weights have learnt defects at one scale. A user who names another size or mode has chosen anew."""
    tiling, theirs = cfg.INPUT.TILING, earlier.INPUT.TILING
    if tiling.MODE in ("auto", theirs.MODE) and cfg.INPUT.SIZE in (0, earlier.INPUT.SIZE):
        cfg.INPUT.SIZE, tiling.MODE = earlier.INPUT.SIZE, theirs.MODE
        tiling.SCALE = tiling.SCALE if tiling.SCALE not in (0, 1) else theirs.SCALE
        if tiling.WINDOW < 0:
            tiling.WINDOW = theirs.WINDOW


def _choose_input(cfg: CfgNode, records: list[ImageRecord]) -> Advice:
    tiling, size = cfg.INPUT.TILING, cfg.INPUT.SIZE
    tiled = {"auto": None, "on": True, "off": False}[tiling.MODE]
    advised = partial(advise, records, masks=cfg.MODEL.MASK_ON)
    if tiling.KEEP_DETAIL and not (tiling.SCALE or size):
        levels = tuple(cfg.INPUT.INTENSITY_RANGE) or None
        advised = partial(advised, edge_width=measure_edge_width(records, levels, _max_pixels(cfg)))
    if tiled is None and tiling.SCALE not in (0, 1):
        tiled = True
    elif tiled is None and size:  # a size alone says how large a whole image should be
        tiled = False
        if (free := advised()).tiled or free.size > 2 * size:
            logger.warning(
                f"The defects are small for whole images of {size} px: consider INPUT.TILING.MODE on."
            )
    # A tile of a given size is in the image's own pixels, unless a scale is given too.
    advice = advised(scale=tiling.SCALE or float(bool(size)), size=size, tiled=tiled)
    if not size and 0 < tiling.WINDOW < advice.size:
        advice = advised(scale=advice.scale, size=tiling.WINDOW, tiled=advice.tiled)
    cfg.INPUT.SIZE, tiling.MODE, tiling.SCALE = advice.size, "on" if advice.tiled else "off", advice.scale

    if advice.boxes_vanish:
        logger.warning(
            "Some defects are shrunk to under 2 px, where they cannot be found. Set INPUT.TILING.MODE on, "
            "with a larger INPUT.TILING.SCALE; `contreg inspect` advises one."
        )

    convolutional = getattr(detector_class(cfg), "convolutional", False)
    if tiling.WINDOW < 0:
        # A network that has only seen parts of a defect finds it in parts, and only tiles are joined up.
        tiling.WINDOW = _WINDOW if convolutional and advice.tiled and advice.boxes_fit and not size else 0
    elif tiling.WINDOW not in (0, advice.size) and not convolutional:
        raise UserError("INPUT.TILING.WINDOW must be 0 for this detector, which predicts at one size only")
    # A size of the user's own may be small for the sake of speed, and says nothing against a level.
    return replace(advice, strides=tuple(sorted({*advice.strides, 32}))) if size else advice


def _choose_augmentation(cfg: CfgNode, records: list[ImageRecord]) -> None:
    keys = cfg.INPUT.AUGMENT
    if keys.QUARTER_TURN < 0:
        few = cfg.DATASETS.TRAIN_FRACTION * sum(len(record.boxes) for record in records) < _FEW_BOXES
        keys.QUARTER_TURN = _QUARTER_TURN if few and not direction_tells_classes(records) else 0.0
    if keys.CLOSE_SCALE < 0:  # a zoom changes the margin that a labeller left, which loosens the boxes
        keys.CLOSE_SCALE = _CLOSE_SCALE if sizes_are_alike(records) else 0.0


def allow_for_crowded_images(cfg: CfgNode, dataset: Dataset) -> None:
    """Raise the cap on detections, in place, if an image has more boxes than it."""
    most = max(len(record.boxes) for records in dataset.splits.values() for record in records)
    if most > cfg.TEST.DETECTIONS_PER_IMAGE:
        cfg.TEST["DETECTIONS_PER_IMAGE"] = 2 * most
        logger.info(f"An image has {most} boxes: TEST.DETECTIONS_PER_IMAGE is raised to {2 * most}.")
