"""The keys under MODEL.MAMBA_YOLO."""

from detectron2.config import CfgNode

from contreg_d2.schema.values import one_of, require

from .network import SIZES


def add_config(cfg: CfgNode) -> None:
    """Add the keys with their defaults, in place."""
    cfg.MODEL.MAMBA_YOLO = CfgNode({"SIZE": "t"})


def check_config(cfg: CfgNode) -> None:
    """Raise a `UserError` for the first of these keys whose value cannot work."""
    require(cfg, "MODEL.MAMBA_YOLO", "SIZE", one_of(SIZES))
