"""Measures of an image's exposure and focus, chosen so that a defect in it hardly moves them."""

from dataclasses import dataclass

import numpy as np

LEAST_SIDE = 16  # pixels: a smaller image cannot be measured
UNKNOWN = 1.0  # the sharpness and grain of an image with too little structure to tell
_SAMPLES = 128  # along each side, at least
_REGIONS = 3  # along each side
_REACH = 8
_ROUNDING = 1 / 3  # what rounding to 8 bits adds to a squared difference, over both axes
_LEAST_STRUCTURE = 0.15  # as a share of the noise: with less, a region says nothing about focus


@dataclass(frozen=True)
class Quality:
    """The measures of one image. Levels are from 0 to 255.

    V(k) is the mean squared difference between pixels k apart, in one of 3 × 3 regions. Sensor noise adds the
    same to each V(k), so it cancels in their differences.

    Attributes:
        shadows, highlights: the lower and upper quartile of the levels.
        sharpness: (V(2) − V(1)) / (V(8) − V(1)), in the sharper regions. Blur drives it down to 0.048.
        grain: V(1) / V(8), likewise. It counts noise as detail.
        detail: √V(2), in the third plainest region and in the richest. The plainest may be background.
        texture: √(V(8) − V(1)), likewise.
        blank_share: the share of pixels that equal all their sampled neighbours.
        band_share: the share of the image in the longest run of rows, or columns, that each hold one value.
    """

    shadows: float
    highlights: float
    sharpness: float
    grain: float
    detail: tuple[float, float]
    texture: tuple[float, float]
    blank_share: float
    band_share: float


def measure_quality(pixels: np.ndarray) -> Quality:
    """The measures of an H×W×C uint8 image, from a grid of samples. Both sides must reach `LEAST_SIDE`."""
    height, width = (side - _REACH for side in pixels.shape[:2])
    # Odd steps, so that the samples do not keep one place in JPEG's blocks.
    down, across = (height // _SAMPLES) | 1, (width // _SAMPLES) | 1

    def grey(y: int, x: int) -> np.ndarray:
        channels = pixels[y : y + height : down, x : x + width : across].transpose(2, 0, 1)
        return channels.astype(np.float32, order="C").mean(0)

    levels = grey(0, 0)
    whole = pixels[::down, ::across].transpose(2, 0, 1).astype(np.uint16, order="C").sum(0)  # to the edges
    squares = np.stack([(grey(k, 0) - levels) ** 2 + (grey(0, k) - levels) ** 2 for k in (1, 2, _REACH)])
    rows, columns = (side // _REGIONS for side in levels.shape)
    regions = squares[:, : _REGIONS * rows, : _REGIONS * columns].reshape(
        3, _REGIONS, rows, _REGIONS, columns
    )
    near, middle, far = regions.mean((2, 4)).reshape(3, -1)
    telling = far - near > _LEAST_STRUCTURE * near
    detail, texture = np.sort(np.sqrt([middle, (far - near).clip(0)]))
    shadows, highlights = np.searchsorted(
        np.bincount(levels.astype(np.uint8).ravel()).cumsum(), (levels.size / 4, levels.size * 3 / 4)
    )
    return Quality(
        shadows=float(shadows),
        highlights=float(highlights),
        sharpness=_upper_quartile((middle - near)[telling] / (far - near)[telling]),
        grain=_upper_quartile((near[telling] - _ROUNDING) / far[telling]),
        detail=(float(detail[2]), float(detail[-1])),
        texture=(float(texture[2]), float(texture[-1])),
        blank_share=float(np.mean(~squares.any(0))),
        band_share=max(_longest_run(np.ptp(whole, axis) == 0) for axis in (0, 1)),
    )


def _upper_quartile(ratios: np.ndarray) -> float:
    """Unknown unless most regions have a say: the few that do may hold nothing but a soft-edged defect."""
    return float(np.sort(ratios)[len(ratios) * 3 // 4]) if 2 * len(ratios) > _REGIONS**2 else UNKNOWN


def _longest_run(flags: np.ndarray) -> float:
    return float(np.diff(np.flatnonzero(~np.r_[False, flags, False])).max() - 1) / len(flags)
