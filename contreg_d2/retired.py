"""Released functions that the package no longer calls, in terms of what took their place.

They are reached by their old import paths, through the tables in moved.py.
"""

from detectron2.config import CfgNode

from contreg_d2.config.defaults import default_config
from contreg_d2.config.keys.model import registered_detector

_FAMILIES = {"YOLO": "Yolo", "MAMBA_YOLO": "MambaYolo", "TRANSFORMERS": "TransformersDetr"}


def add_detector_keys(model: CfgNode) -> None:
    """Add the groups YOLO, MAMBA_YOLO and TRANSFORMERS to a config's MODEL node."""
    defaults = default_config().MODEL
    model.update({group: defaults[group] for group in _FAMILIES})


def validate_detector_keys(model: CfgNode) -> None:
    """Raise a `UserError` for a value in those groups that cannot work."""
    cfg = default_config()
    cfg.MODEL = model
    for name in _FAMILIES.values():
        registered_detector(name).check_config(cfg)
