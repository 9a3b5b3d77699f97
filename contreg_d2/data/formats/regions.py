"""Marked pixels to defects: their boxes and outlines."""

from dataclasses import dataclass

import numpy as np

from contreg_d2.data.formats.labels import Corners

NOISE = 8  # of 255: what compression leaves on the background
FAINT = 31  # of 255: a patch no brighter is no defect beside a bright one
_LEAST_FAINT_AREA = 16  # pixels; a smaller faint patch is a stray touch of the brush


@dataclass(frozen=True)
class Region:
    """The pixels of one defect.

    Attributes:
        corners: the box around them: x0, y0, x1, y1.
        area: their number.
        outline: a K×2 polygon around each connected part.
    """

    corners: Corners
    area: int
    outline: list[np.ndarray]


def find_regions(marked: np.ndarray, max_gap: int) -> list[Region]:
    """The 8-connected regions of H×W bools. Those with at most `max_gap` pixels between them are one."""
    import cv2

    left, top, width, height = cv2.boundingRect(marked.view(np.uint8))
    if not width:
        return []
    marked = marked[top : top + height, left : left + width]
    reach = np.ones((min(max_gap, height) + 1, min(max_gap, width) + 1), np.uint8)
    _, numbers, extents, _ = cv2.connectedComponentsWithStats(cv2.dilate(marked.astype(np.uint8), reach))
    regions = []
    for number, (x, y, across, down, _) in enumerate(extents.tolist()[1:], 1):
        window = np.s_[y : y + down, x : x + across]
        own = marked[window] & (numbers[window] == number)
        outline = trace(own, left + x, top + y)
        points = np.concatenate(outline)
        (x0, y0), (x1, y1) = points.min(0).tolist(), points.max(0).tolist()
        regions.append(Region((x0, y0, x1, y1), int(own.sum()), outline))
    return sorted(regions, key=lambda region: (region.corners[1], region.corners[0]))


def above_half(strength: np.ndarray) -> np.ndarray:
    """H×W bools from soft levels of 0 to 255.

    Each patch is cut at half its own peak, so that a faint defect is not lost beside a bright one.
    """
    from scipy import ndimage

    if 0 < (top := int(strength.max())) <= FAINT:
        strength = strength.astype(np.int16) * 255 // top
    patches, _ = ndimage.label(strength > NOISE, np.ones((3, 3)))
    inside, bright = np.zeros(strength.shape, bool), strength.max() / 2
    for number, window in enumerate(ndimage.find_objects(patches), 1):
        own = np.where(patches[window] == number, strength[window], 0)
        core = own > (peak := own.max()) / 2
        if peak > bright or (peak > FAINT and core.sum() >= _LEAST_FAINT_AREA):
            inside[window] |= core
    return inside


def trace(marked: np.ndarray, left: float = 0, top: float = 0) -> list[np.ndarray]:
    """K×2 polygons along the outer edges of the true pixels of an H×W array that lies at `left`, `top`."""
    import cv2

    marked = np.ascontiguousarray(marked, np.uint8)
    x, y, width, height = cv2.boundingRect(marked)
    if not width:
        return []
    # OpenCV goes through pixel centres. At twice the size, each of those is next to one pixel corner.
    doubled = marked[y : y + height, x : x + width].repeat(2, 0).repeat(2, 1)
    contours, _ = cv2.findContours(doubled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    polygons = [(contour[:, 0] + 1) // 2 + np.array([left + x, top + y], np.float64) for contour in contours]
    return [points[(points != np.roll(points, 1, 0)).any(1)] for points in polygons]
