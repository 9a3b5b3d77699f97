"""The keys under MODEL.DENSE. docs/detectors.md describes each."""

from detectron2.config import CfgNode

from contreg_d2.config.checks import NOT_NEGATIVE, POSITIVE, POSITIVE_SHARE, require


def add_config(cfg: CfgNode) -> None:
    """Add the keys with their defaults, in place."""
    keys = cfg.MODEL.DENSE = CfgNode()
    keys.WIDTH = 64
    keys.FLIP_AVERAGING = False
    keys.NMS_IOU = 0.7
    keys.NMS_SIGMA = 0.25


def check_config(cfg: CfgNode) -> None:
    """Raise a `UserError` for the first of these keys whose value cannot work."""
    require(cfg, "MODEL.DENSE", "WIDTH", POSITIVE)
    require(cfg, "MODEL.DENSE", "NMS_IOU", POSITIVE_SHARE)
    require(cfg, "MODEL.DENSE", "NMS_SIGMA", NOT_NEGATIVE)
