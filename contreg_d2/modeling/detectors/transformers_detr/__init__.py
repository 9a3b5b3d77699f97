"""Deformable DETR, Conditional DETR and RT-DETR, from the optional transformers package."""

from .detector import TransformersDetr

__all__ = ["TransformersDetr"]
