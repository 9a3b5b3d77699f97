"""How an image meets the network: resized whole, or cut into overlapping tiles."""

import math
from typing import NamedTuple

import cv2
import numpy as np


class Window(NamedTuple):
    """A rectangle of an image, in whole pixels."""

    x0: int
    y0: int
    x1: int
    y1: int

    def cut(self, pixels: np.ndarray) -> np.ndarray:
        return pixels[self.y0 : self.y1, self.x0 : self.x1]


def tile_grid(height: int, width: int, size: int, overlap: float) -> list[Window]:
    """Evenly spaced tiles that cover the image, and share at least `overlap` of their side."""

    def starts(length: int) -> list[int]:
        last = max(0, length - size)
        steps = math.ceil(last / max(1, size * (1 - overlap)))
        return np.linspace(0, last, steps + 1).round().astype(int).tolist()

    return [
        Window(x, y, min(x + size, width), min(y + size, height))
        for y in starts(height)
        for x in starts(width)
    ]


def rescale(pixels: np.ndarray, scale: float) -> np.ndarray:
    """A copy of an H×W×C image, `scale` times as large."""
    height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    return cv2.resize(pixels, (width, height), interpolation=method).reshape(height, width, -1)


def network_pixels(pixels: np.ndarray, bgr: bool) -> np.ndarray:
    """From H×W×1 grey or H×W×3 RGB to a new 3×H×W array."""
    planes = np.broadcast_to(pixels.transpose(2, 0, 1), (3, *pixels.shape[:2]))
    return (planes[::-1] if bgr else planes).copy()
