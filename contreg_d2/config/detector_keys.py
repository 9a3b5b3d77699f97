"""The keys of the detectors other than DETR."""

from detectron2.config import CfgNode


def add_detector_keys(model: CfgNode) -> None:
    pass
