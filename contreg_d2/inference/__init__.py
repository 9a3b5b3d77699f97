"""Running a trained model on new images, and exporting it."""

from contreg_d2.runtime.detections import Detections

from .predictor import Predictor

__all__ = ["Detections", "Predictor"]
