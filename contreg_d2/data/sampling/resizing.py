"""Resizing for training, by OpenCV. The runtime has its own, which gives the same pixels without it."""

import cv2
import numpy as np


def rescale(pixels: np.ndarray, scale: float) -> np.ndarray:
    """A copy of an H×W×C image, `scale` times as large."""
    height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    return cv2.resize(pixels, (width, height), interpolation=method).reshape(height, width, -1)
