"""How an image meets the network: resized whole, or cut into overlapping tiles."""

import math
from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    """A rectangle of an image, in whole pixels."""

    x0: int
    y0: int
    x1: int
    y1: int

    def cut(self, pixels: np.ndarray) -> np.ndarray:
        """This part of an H×W×… array, as a view."""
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


def equal_tiles(height: int, width: int, largest: int, overlap: int, step: float) -> list[Window]:
    """The fewest tiles of one shape that cover the image, each no larger than it need be.

    Args:
        largest: the longest side that a tile may have, in pixels.
        overlap: the pixels that neighbours share at least. It must be below `largest`.
        step: sides grow to a multiple of this, since the network would pad them to it anyway.
    """

    def spans(length: int) -> list[tuple[int, int]]:
        count = max(1, math.ceil((length - overlap) / (largest - overlap)))
        needed = math.ceil((length + (count - 1) * overlap) / count)
        side = min(length, largest, max(needed, int(math.ceil(needed / step) * step)))
        starts = np.linspace(0, length - side, count).round().astype(int).tolist()
        return [(start, start + side) for start in starts]

    return [Window(x0, y0, x1, y1) for y0, y1 in spans(height) for x0, x1 in spans(width)]


def network_pixels(pixels: np.ndarray, bgr: bool) -> np.ndarray:
    """From H×W×1 grey or H×W×3 RGB to a new 3×H×W array."""
    planes = np.broadcast_to(pixels.transpose(2, 0, 1), (3, *pixels.shape[:2]))
    return (planes[::-1] if bgr else planes).copy()
