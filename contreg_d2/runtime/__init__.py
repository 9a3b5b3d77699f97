"""Pixels in, verdict out. Needs NumPy, image libraries and onnxruntime, and no PyTorch."""

from .acceptance import AcceptanceRule, Observation, Outcome, Verdict
from .inspector import Inspector

__all__ = ["AcceptanceRule", "Inspector", "Observation", "Outcome", "Verdict"]
