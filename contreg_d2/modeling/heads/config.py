"""Fits the keys under MODEL.DENSE_HEAD to the data, for the detectors that have this pyramid and head."""

import logging
import re

from detectron2.config import CfgNode

from contreg_d2.data.dataset.advice import Advice
from contreg_d2.errors import UserError
from contreg_d2.schema.keys import CONFIG_VERSION

logger = logging.getLogger(__name__)

_USUAL_LEVELS = ["res3", "res4", "res5"]


def assignment_of(cfg: CfgNode) -> str:
    """MODEL.DENSE_HEAD.ASSIGNMENT. Weights that were trained under the other one give shifted boxes."""
    # Detectron2's merge_from_file upgrades nothing, so a key that the file lacks has today's default.
    if cfg.MODEL.DENSE_HEAD.ASSIGNMENT == "auto" and cfg.CONTREG_VERSION != CONFIG_VERSION:
        raise UserError("this config is of an earlier version: read it with contreg_d2.config.load_config")
    return cfg.MODEL.DENSE_HEAD.ASSIGNMENT


def inherit_config(cfg: CfgNode, earlier: CfgNode) -> None:
    """Take what was left open from the config of the weights to start from, which fit no other."""
    keys = cfg.MODEL.DENSE_HEAD
    if keys.ASSIGNMENT == "auto":
        keys.ASSIGNMENT = earlier.MODEL.DENSE_HEAD.ASSIGNMENT
    _set_levels(cfg, earlier.MODEL.TIMM.OUT_FEATURES)


def adapt_config(cfg: CfgNode, advice: Advice) -> None:
    """Fill in the assignment and the pyramid's levels, where they were left to the data."""
    keys = cfg.MODEL.DENSE_HEAD
    if keys.ASSIGNMENT == "auto":
        keys.ASSIGNMENT = "overlap"
    _set_levels(cfg, [f"res{stride.bit_length() - 1}" for stride in advice.strides])


def _set_levels(cfg: CfgNode, levels: list[str]) -> None:
    model = cfg.MODEL
    is_open = model.DENSE_HEAD.LEVELS == "auto" and model.BACKBONE.NAME == "build_timm_backbone"
    model.DENSE_HEAD.LEVELS = "given"
    if not is_open or list(model.TIMM.OUT_FEATURES) != _USUAL_LEVELS:
        return
    gone = {name[-1] for name in _USUAL_LEVELS if name not in levels}
    sources = [
        s for s in model.CONTINUITY.SOURCES if not (re.fullmatch(r"(res|p)\d", str(s)) and s[-1] in gone)
    ]
    if model.CONTINUITY.SOURCES and not sources:  # the regulariser needs the coarse level if no box does
        levels = sorted({*levels, *_USUAL_LEVELS})
    else:
        model.CONTINUITY.SOURCES = sources
    model.TIMM.OUT_FEATURES = list(levels)
    if levels != _USUAL_LEVELS:
        logger.info(f"The pyramid is built on {', '.join(levels)}.")
