"""Measures of an image's exposure, focus, colour and wholeness, which a defect in it hardly moves."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

LEAST_SIDE = 16  # pixels: a smaller image cannot be measured
UNKNOWN = 1.0  # the sharpness and grain of an image with too little structure to tell
EDGES = ("at the top", "at the bottom", "on the left", "on the right", "inside")
LEVEL_NOISE = 4
HARD_EDGES = 1 / 7  # the sharpness of an image that holds nothing but steps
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
        shadows, highlights: the lower and upper quartile of the levels. In a black-and-white image, where
            quartiles would jump with the share of white, they are black and white.
        sharpness: (V(2) − V(1)) / (V(8) − V(1)), in the sharper regions. Blur drives it down to 0.048.
        grain: V(1) / V(8), likewise. It counts noise as detail.
        detail: √V(2), in the third plainest region and in the richest. The plainest may be background.
        texture: √(V(8) − V(1)), likewise.
        blank_share: the share of pixels that equal all their sampled neighbours.
        band_share: the share of the image in the longest run of rows, or columns, that each hold one value.
        cuts: for each of `EDGES`, the share of lines there that hold one value, right beside lines that
            hold a picture. Data that never arrived looks so. Inside the image, and in the colour of the
            background, only zeros count.
        channels: 1 or 3.
        coloured: the share of pixels whose channels differ.
        cast: red less blue, and green less the mean, as shares of the mean level.
    """

    shadows: float
    highlights: float
    sharpness: float
    grain: float
    detail: tuple[float, float]
    texture: tuple[float, float]
    blank_share: float
    band_share: float
    cuts: tuple[float, ...]
    channels: int
    coloured: float
    cast: tuple[float, float]

    @property
    def signal(self) -> float:
        """About the highest level. It tells a dark surface with bright marks from one that lacks light."""
        return self.highlights + 2 * self.texture[1]


def measure_quality(pixels: np.ndarray) -> Quality:
    """The measures of an H×W×C uint8 image, from a grid of samples. Both sides must reach `LEAST_SIDE`."""
    height, width = (side - _REACH for side in pixels.shape[:2])
    # Odd steps, so that the samples do not keep one place in JPEG's blocks.
    down, across = (height // _SAMPLES) | 1, (width // _SAMPLES) | 1

    def grey(y: int, x: int) -> np.ndarray:
        channels = pixels[y : y + height : down, x : x + width : across].transpose(2, 0, 1)
        return channels.astype(np.float32, order="C").mean(0)

    levels = grey(0, 0)
    planes = pixels[::down, ::across].transpose(2, 0, 1).astype(np.uint16, order="C")  # to the edges
    whole = planes.sum(0)
    squares = np.stack([(grey(k, 0) - levels) ** 2 + (grey(0, k) - levels) ** 2 for k in (1, 2, _REACH)])
    rows, columns = (side // _REGIONS for side in levels.shape)
    regions = squares[:, : _REGIONS * rows, : _REGIONS * columns].reshape(
        3, _REGIONS, rows, _REGIONS, columns
    )
    near, middle, far = regions.mean((2, 4)).reshape(3, -1)
    telling = far - near > _LEAST_STRUCTURE * near
    detail, texture = np.sort(np.sqrt([middle, (far - near).clip(0)]))
    counts = np.bincount(levels.astype(np.uint8).ravel(), minlength=256)
    shadows, highlights = np.searchsorted(counts.cumsum(), (levels.size / 4, levels.size * 3 / 4))
    sharpness = _upper_quartile((middle - near)[telling] / (far - near)[telling])
    if min(counts[:32].sum(), counts[-32:].sum()) >= 0.002 * levels.size and not counts[64:192].any():
        # Without a grey pixel there is no blur, whatever the samples make of a few edges.
        shadows, highlights, sharpness = 0, 255, max(sharpness, HARD_EDGES)
    red, green, blue = np.broadcast_to(planes.mean((1, 2)), 3)
    mean = (red + green + blue) / 3
    top, bottom, rows_inside = _cuts(pixels[:, ::across])
    left, right, columns_inside = _cuts(pixels[::down].swapaxes(0, 1))
    return Quality(
        shadows=float(shadows),
        highlights=float(highlights),
        sharpness=sharpness,
        grain=_upper_quartile((near[telling] - _ROUNDING) / far[telling]),
        detail=(float(detail[2]), float(detail[-1])),
        texture=(float(texture[2]), float(texture[-1])),
        blank_share=float(np.mean(~squares.any(0))),
        band_share=max(_longest_run(np.ptp(whole, axis) == 0) for axis in (0, 1)),
        cuts=(top, bottom, left, right, max(rows_inside, columns_inside)),
        channels=len(planes),
        coloured=float(np.mean(np.ptp(planes, 0) > 0)),
        cast=(float((red - blue) / (mean + LEVEL_NOISE)), float((green - mean) / (mean + LEVEL_NOISE))),
    )


def _cuts(lines: np.ndarray) -> list[float]:
    """The shares of L×N×C lines that are cut off first, last and between. A channel may be lost alone."""
    shares = np.zeros((lines.shape[2], 3))
    for plane, own in zip(np.ascontiguousarray(lines.transpose(2, 0, 1)), shares, strict=True):
        values = np.where(np.ptp(plane, 1) == 0, plane[:, 0].astype(int), -1)
        for start, stop in pairwise(np.r_[0, np.flatnonzero(np.diff(values)) + 1, len(plane)]):
            place = 0 if start == 0 else 1 if stop == len(plane) else 2
            if values[start] < 0 or (values[start] and (place == 2 or values[start] == np.median(plane))):
                continue
            # Data may end within a line, and JPEG smears the cut over a block. Clipping sets in by degrees.
            beside = plane[max(0, start - _REACH - 1) : stop + _REACH + 1]
            if (np.abs(beside - values[start]) > LEVEL_NOISE).mean(1).max() > 0.5:
                own[place] += (stop - start) / len(plane)
    return shares.max(0).tolist()


def _upper_quartile(ratios: np.ndarray) -> float:
    """Unknown unless most regions have a say: the few that do may hold nothing but a soft-edged defect."""
    return float(np.sort(ratios)[len(ratios) * 3 // 4]) if 2 * len(ratios) > _REGIONS**2 else UNKNOWN


def _longest_run(flags: np.ndarray) -> float:
    return float(np.diff(np.flatnonzero(~np.r_[False, flags, False])).max() - 1) / len(flags)
