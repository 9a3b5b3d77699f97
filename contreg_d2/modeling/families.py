"""Each import registers a family of detectors."""

from . import mamba_yolo, timm_fpn, transformers_detr, yolo  # noqa: F401
