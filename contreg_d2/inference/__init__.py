"""Running a trained model on new images, and exporting it."""

from .detections import Detections
from .predictor import Predictor

__all__ = ["Detections", "Predictor"]
