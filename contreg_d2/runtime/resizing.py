"""Resizing in NumPy, to the values that training gets from OpenCV, which would double a bundle's size."""

from functools import lru_cache

import numpy as np

_ONE = 2048  # OpenCV's bilinear weights are multiples of 1 / 2048
_AVERAGED_AT_ONCE = 8
_ENLARGED_AT_ONCE = 32  # rows, so that the temporary arrays stay in the cache


def resize(pixels: np.ndarray, scale: float) -> np.ndarray:
    """An H×W×C uint8 image, `scale` times as large: shrunk by area averaging, or enlarged bilinearly."""
    height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
    if (height, width) == pixels.shape[:2]:
        return pixels
    return _shrink(pixels, height, width) if scale < 1 else _enlarge(pixels, height, width)


def _shrink(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    old_height, old_width, channels = pixels.shape
    rows = np.empty((height, old_width * channels), np.float32)
    for new, old, weights in _averages(old_height, height, 1):
        np.matmul(weights, pixels[old].astype(np.float32).reshape(-1, rows.shape[1]), out=rows[new])
    means = np.empty((height, width * channels), np.float32)
    for new, old, weights in _averages(old_width, width, channels):
        np.matmul(rows[:, old], weights.T, out=means[:, new])
    halved = (old_height, old_width) == (2 * height, 2 * width)  # only then does OpenCV round halves up
    return (means + 0.5 if halved else np.rint(means, out=means)).astype(np.uint8).reshape(height, width, -1)


@lru_cache(maxsize=8)
def _averages(length: int, count: int, channels: int) -> list[tuple[slice, slice, np.ndarray]]:
    """Blocks (new values, old values, weights) of the matrix that averages `length` pixels into `count`."""
    step, blocks = length / count, []
    for first in range(0, count, _AVERAGED_AT_ONCE):
        last = min(first + _AVERAGED_AT_ONCE, count)
        edges = np.arange(first, last + 1)[:, None] * step
        start, stop = int(edges[0, 0]), min(length, int(np.ceil(edges[-1, 0])))
        shares = np.diff((edges - np.arange(start, stop)).clip(0, 1), axis=0) / step
        weights = (shares[:, None, :, None] * np.eye(channels)[:, None]).astype(np.float32)
        new, old = slice(first * channels, last * channels), slice(start * channels, stop * channels)
        blocks.append((new, old, weights.reshape((last - first) * channels, -1)))
    return blocks


def _enlarge(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    left, right, across = _neighbours(pixels.shape[1], width)
    above, below, down = _neighbours(pixels.shape[0], height)
    planes = np.empty((pixels.shape[2], height, width), np.uint8)
    for first in range(0, height, _ENLARGED_AT_ONCE):
        new = slice(first, first + _ENLARGED_AT_ONCE)
        top, share = above[first], down[new, None]
        old = pixels[top : below[new][-1] + 1].transpose(2, 0, 1).astype(np.int32, order="C")
        wide = (old.take(left, 2) * (_ONE - across) + old.take(right, 2) * across) >> 4
        upper, lower = wide.take(above[new] - top, 1), wide.take(below[new] - top, 1)
        planes[:, new] = ((upper * (_ONE - share) >> 16) + (lower * share >> 16) + 2) >> 2
    return planes.transpose(1, 2, 0)


def _neighbours(length: int, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each new pixel, the old ones on either side of its centre, and the weight of the second."""
    centres = ((np.arange(count) + 0.5) * (length / count) - 0.5).astype(np.float32)
    before = np.floor(centres)
    share = np.rint((centres - before) * _ONE).astype(np.int32)
    return before.astype(int).clip(0, length - 1), (before.astype(int) + 1).clip(0, length - 1), share
