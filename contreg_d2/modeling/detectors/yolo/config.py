"""The keys under MODEL.YOLO."""

from detectron2.config import CfgNode

from contreg_d2.schema.values import one_of, require

_SIZES = {"yolov8": "nsmlx", "yolov10": "nsmblx", "yolo11": "nsmlx", "yolov12": "nsmlx"}


def add_config(cfg: CfgNode) -> None:
    """Add the keys with their defaults, in place."""
    cfg.MODEL.YOLO = CfgNode({"NAME": "yolov8", "SIZE": "n"})


def check_config(cfg: CfgNode) -> None:
    """Raise a `UserError` for the first of these keys whose value cannot work."""
    require(cfg, "MODEL.YOLO", "NAME", one_of(_SIZES))
    require(cfg, "MODEL.YOLO", "SIZE", one_of(_SIZES[cfg.MODEL.YOLO.NAME]))
