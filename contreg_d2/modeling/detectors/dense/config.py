"""The keys under MODEL.DENSE. docs/detectors.md describes each."""

from detectron2.config import CfgNode

from contreg_d2.data.dataset.advice import Advice
from contreg_d2.modeling.heads import config as head_config
from contreg_d2.schema.values import NOT_NEGATIVE, POSITIVE, POSITIVE_SHARE, SHARE, one_of, require

_LARGEST_FLIPPED = 256  # pixels; up to here each further view costs only milliseconds


def add_config(cfg: CfgNode) -> None:
    """Add the keys with their defaults, in place."""
    keys = cfg.MODEL.DENSE = CfgNode()
    keys.WIDTH = 64
    keys.FLIP_AVERAGING = "auto"
    keys.NMS_IOU = 0.7
    keys.NMS_SIGMA = 0.25
    keys.VOTE_IOU = 0.6


def check_config(cfg: CfgNode) -> None:
    """Raise a `UserError` for the first of these keys whose value cannot work."""
    require(cfg, "MODEL.DENSE", "WIDTH", POSITIVE)
    require(cfg, "MODEL.DENSE", "FLIP_AVERAGING", one_of(["auto", "on", "off"]))
    require(cfg, "MODEL.DENSE", "NMS_IOU", POSITIVE_SHARE)
    require(cfg, "MODEL.DENSE", "NMS_SIGMA", NOT_NEGATIVE)
    require(cfg, "MODEL.DENSE", "VOTE_IOU", SHARE)


def inherit_config(cfg: CfgNode, earlier: CfgNode) -> None:
    """Take what was left open from the config of the weights to start from."""
    head_config.inherit_config(cfg, earlier)
    if cfg.MODEL.DENSE.FLIP_AVERAGING == "auto":
        cfg.MODEL.DENSE.FLIP_AVERAGING = earlier.MODEL.DENSE.FLIP_AVERAGING


def adapt_config(cfg: CfgNode, advice: Advice) -> None:
    """Fill in what was left to the data."""
    head_config.adapt_config(cfg, advice)
    if cfg.MODEL.DENSE.FLIP_AVERAGING == "auto":
        cheap = not advice.tiled and advice.size <= _LARGEST_FLIPPED
        cfg.MODEL.DENSE.FLIP_AVERAGING = "on" if cheap and cfg.INPUT.AUGMENT.HORIZONTAL_FLIP else "off"
