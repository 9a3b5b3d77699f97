"""Keeps runs and studies going that were started under a release whose shipped recipes have since changed."""

import logging
from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode

from .checks import value_of
from .values import with_values

logger = logging.getLogger(__name__)

# For each shipped file, the keys that it now sets otherwise: (the value in version 1, today's).
RECIPE_CHANGES: dict[str, dict[str, tuple[Any, Any]]] = {
    "base/small_data.yaml": {
        "INPUT.TILING.SCALE": (1.0, 0.0),
        "INPUT.TILING.WINDOW": (0, -1),
        "MODEL.DENSE_HEAD.ASSIGNMENT": ("centre", "auto"),
        "MODEL.DENSE_HEAD.LEVELS": ("given", "auto"),
    },
    "dense/r18_baseline.yaml": {
        "MODEL.DENSE.FLIP_AVERAGING": ("off", "auto"),
        "MODEL.DENSE.VOTE_IOU": (0.0, 0.6),
        "MODEL.TIMM.NAME": ("resnet18.a1_in1k", "resnet18.tv_in1k"),
        "SOLVER.BACKBONE_LR_FACTOR": (0.5, 0.12),
        "INPUT.AUGMENT.QUARTER_TURN": (0.0, -1.0),
        "MODEL.TIMM.DROP_PATH": (0.0, 0.15),
        "INPUT.AUGMENT.STRETCH": (0.0, 0.35),
        "INPUT.AUGMENT.BRIGHTNESS": (0.2, 0.35),
        "INPUT.AUGMENT.CONTRAST": (0.2, 0.4),
        "SOLVER.OPTIMIZER": ("adamw", "muon"),
        "SOLVER.MUON_LR_FACTOR": (1.0, 2.0),
        "SOLVER.MIN_ITER": (900, 1500),
    },
    "base/yolo.yaml": {"TEST.DETECTIONS_PER_IMAGE": (300, 100)},
    "base/yolo_paper.yaml": {"INPUT.AUGMENT.COPY_PASTE": (0.4, 0.0), "SOLVER.NOMINAL_BATCH": (0, 64)},
}
# Keys whose default is not what version 1 did, in the same form.
CORRECTIONS = {"MODEL.TIMM.VERSION": (1, 2)}


def is_version_1(content: Mapping[str, Any]) -> bool:
    """Whether this is a whole config as version 1 stored it, with a run or a model."""
    return "CONTREG_VERSION" in content and "VIS_PERIOD" in content and "PLUGINS" not in content


def for_resuming(cfg: CfgNode, saved: CfgNode) -> CfgNode:
    """`cfg` with the values of the stopped run `saved`, wherever only a changed recipe parts the two."""
    kept = {
        key: released
        for changes in (*RECIPE_CHANGES.values(), CORRECTIONS)
        for key, (released, today) in changes.items()
        if (value_of(saved, key), value_of(cfg, key)) == (released, today)
    }
    if kept:
        logger.info(f"The run keeps its own {', '.join(kept)}, which the shipped recipe now sets otherwise.")
    return with_values(cfg, kept)
