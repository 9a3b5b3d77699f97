"""Mamba YOLO (Wang et al., arXiv 2406.05835), in plain PyTorch."""

from .detector import MambaYolo

__all__ = ["MambaYolo"]
