"""Pixels in, verdict out. Needs NumPy, image libraries and onnxruntime, and no PyTorch."""

from .acceptance import AcceptanceRule, Outcome, Verdict
from .inspector import Inspector

__all__ = ["AcceptanceRule", "Inspector", "Outcome", "Verdict"]
