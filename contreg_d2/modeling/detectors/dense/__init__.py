"""A one-stage detector of a backbone, a light pyramid and YOLOv8's head."""

from .model import DenseDetector

__all__ = ["DenseDetector"]
