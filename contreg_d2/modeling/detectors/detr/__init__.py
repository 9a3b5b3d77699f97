"""DETR (Carion et al., 2020), with options that make it learn from little data."""

from .model import Detr

__all__ = ["Detr"]
