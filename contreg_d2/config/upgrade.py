"""What earlier versions stored, brought to today's form. No other code knows what they were like.

Version 0 is commit 6a64689, and version 1 is commit 2ae794a. To change a default, or a value in a shipped
recipe, raise CONFIG_VERSION and list the change here under the version before.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from contreg_d2.files import require_version
from contreg_d2.schema.keys import CONFIG_VERSION
from contreg_d2.schema.values import flatten, value_of, with_values

logger = logging.getLogger(__name__)

DEFAULTS = ""  # in place of a recipe's name
# What `dense` gained after version 0, and `fast_detr` after version 1.
_MUON_RECIPE: dict[str, tuple[Any, Any]] = {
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
}
# For each version and shipped recipe, the keys that were set otherwise: (the value then, today's).
CHANGES: dict[int, dict[str, dict[str, tuple[Any, Any]]]] = {
    0: {
        DEFAULTS: {"MODEL.TIMM.VERSION": (1, 2)},
        "base/small_data.yaml": {
            "INPUT.TILING.SCALE": (1.0, 0.0),
            "INPUT.TILING.WINDOW": (0, -1),
            "MODEL.DENSE_HEAD.ASSIGNMENT": ("centre", "auto"),
            "MODEL.DENSE_HEAD.LEVELS": ("given", "auto"),
        },
        "dense/r18_baseline.yaml": {
            "MODEL.DENSE.FLIP_AVERAGING": ("off", "auto"),
            "MODEL.DENSE.VOTE_IOU": (0.0, 0.6),
            **_MUON_RECIPE,
        },
        "base/yolo.yaml": {"TEST.DETECTIONS_PER_IMAGE": (300, 100)},
        "base/yolo_paper.yaml": {"INPUT.AUGMENT.COPY_PASTE": (0.4, 0.0), "SOLVER.NOMINAL_BATCH": (0, 64)},
    },
    1: {
        DEFAULTS: {
            "INPUT.TILING.WINDOW": (0, -1),
            "MODEL.DENSE_HEAD.ASSIGNMENT": ("centre", "auto"),
            "MODEL.DENSE_HEAD.LEVELS": ("given", "auto"),
            "MODEL.DENSE.FLIP_AVERAGING": ("off", "auto"),
            "MODEL.DENSE.VOTE_IOU": (0.0, 0.6),
            "SOLVER.PATIENCE_MIN_AP": (0.0, 10.0),
            "INPUT.TILING.KEEP_DETAIL": (False, True),
        },
        # These two set what has since become the default.
        "base/small_data.yaml": {
            "INPUT.TILING.WINDOW": (-1, -1),
            "MODEL.DENSE_HEAD.ASSIGNMENT": ("auto", "auto"),
            "MODEL.DENSE_HEAD.LEVELS": ("auto", "auto"),
        },
        "dense/r18_baseline.yaml": {
            "MODEL.DENSE.FLIP_AVERAGING": ("auto", "auto"),
            "MODEL.DENSE.VOTE_IOU": (0.6, 0.6),
        },
        "base/muon.yaml": {"MODEL.SURFACE.ENABLED": (False, True), "INPUT.AUGMENT.CLOSE_SCALE": (0.0, -1.0)},
        "fast_detr/r18_baseline.yaml": {
            **_MUON_RECIPE,
            "MODEL.DETR.MATCHER": ("HungarianMatcher", "QualityMatcher"),
            "MODEL.DETR.VOTE_IOU": (0.0, 0.6),
            "MODEL.DETR.DUPLICATE_POWER": (2.0, 4.0),
            "MODEL.DETR.PROPOSAL_SHARE": (0.0, 0.5),
            "MODEL.DETR.FLIP_AVERAGING": ("off", "auto"),
        },
    },
}


def version_of(content: Mapping[str, Any], origin: str | Path) -> int:
    """The version of a config that states one. A newer one than today's is refused."""
    version = content.get("CONTREG_VERSION")
    require_version(version, CONFIG_VERSION, origin)
    # Version 0 called itself 1 too. Its whole configs, which have Detectron2's every key, lack PLUGINS.
    return (
        0
        if version == 1 and "VIS_PERIOD" in content and "PLUGINS" not in content
        else content["CONTREG_VERSION"]
    )


def recipe_of(version: int, name: str) -> dict[str, Any]:
    """The dotted keys that make a shipped recipe what it was in `version`."""
    steps = (CHANGES[step].get(name, {}) for step in reversed(range(version, CONFIG_VERSION)))
    return {key: then for changes in steps for key, (then, _) in changes.items()}


def defaults_of(version: int) -> dict[str, Any]:
    """The dotted keys that had another default in `version`, or whose absence meant another value."""
    return recipe_of(version, DEFAULTS)


def upgraded(content: Mapping[str, Any], origin: str | Path) -> dict[str, Any]:
    """A config that a run, a model or a study stored, as today's dotted keys."""
    earlier = defaults_of(version_of(content, origin))
    return earlier | dict(flatten(content)) | {"CONTREG_VERSION": CONFIG_VERSION}


def upgraded_training(state: dict[str, Any]) -> dict[str, Any]:
    """What a checkpoint holds for `--resume`, in today's form."""
    if "done" not in state or "clock" in state:
        return state
    # Version 0 updated the weights at every step, and had neither a time budget nor an acceptance rule.
    updates = {"count": state["done"], "pending": 0, "gradients": {}, "scaler": {}}
    hooks = state["hooks"] | {"Validation": {"rule": None} | state["hooks"]["Validation"]}
    return state | {"clock": {"done": state["done"]}, "updates": updates, "hooks": hooks}


def for_resuming(cfg: CfgNode, saved: CfgNode) -> CfgNode:
    """`cfg` with the values of the stopped run `saved`, wherever only a listed change parts the two."""
    kept = {
        key: then
        for recipes in CHANGES.values()
        for changes in recipes.values()
        for key, (then, today) in changes.items()
        if value_of(saved, key) == then != today == value_of(cfg, key)
    }
    if kept:
        logger.info(f"The run keeps its own {', '.join(kept)}, which this version would set otherwise.")
    return with_values(cfg, kept)
