"""Training and evaluating a configured detector."""

from .evaluating import evaluate
from .training import train

__all__ = ["evaluate", "train"]
