"""The shapes that labelling tools draw, each as a `Box` with its outline. Angles are clockwise radians."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise

import numpy as np

from contreg_d2.data.findings import Malformed
from contreg_d2.data.formats.labels import Box, Corners, around_centre, around_rotated, extent
from contreg_d2.data.formats.regions import trace

_ELLIPSE_POINTS = 32


def polygon(coordinates: Sequence[float], name: str) -> Box:
    """The polygon x0, y0, x1, y1, ..."""
    corners = extent(coordinates)
    return Box(corners, name, outline=[np.reshape(coordinates, (-1, 2))] if len(coordinates) >= 6 else [])


def rectangle(corners: Corners, name: str, radians: float = 0.0) -> Box:
    """A rectangle, turned about its centre. An upright one needs no outline."""
    if not radians:
        return Box(corners, name)
    return Box(around_rotated(corners, radians), name, outline=[_turned(_vertices(corners), radians)])


def ellipse(x: float, y: float, radius_x: float, radius_y: float, name: str, radians: float = 0.0) -> Box:
    """An ellipse, turned about its centre (x, y)."""
    angles = np.linspace(0, 2 * math.pi, _ELLIPSE_POINTS, endpoint=False)
    rim = np.stack([x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)], 1)
    cos, sin = math.cos(radians), math.sin(radians)
    across, down = math.hypot(radius_x * cos, radius_y * sin), math.hypot(radius_x * sin, radius_y * cos)
    return Box(around_centre(x, y, 2 * across, 2 * down), name, outline=[_turned(rim, radians)])


def line(coordinates: Sequence[float], name: str) -> Box:
    """The line through x0, y0, x1, y1, ... in pixels. It is a pixel thick, to have an area."""
    x0, y0, x1, y1 = extent(coordinates)
    if (x0, y0) == (x1, y1):
        return Box((x0, y0, x1, y1), name)
    strokes = []
    for start, end in pairwise(np.reshape(coordinates, (-1, 2))):
        if length := math.dist(start, end):
            side = (end - start)[::-1] * [0.5, -0.5] / length
            strokes.append(np.array([start + side, end + side, end - side, start - side]))
    corners = around_centre((x0 + x1) / 2, (y0 + y1) / 2, max(x1 - x0, 1), max(y1 - y0, 1))
    return Box(corners, name, outline=strokes)


def painted(marked: np.ndarray, name: str, left: float = 0, top: float = 0) -> Box:
    """All true pixels of an H×W array that lies at `left`, `top`, as one defect."""
    outline = trace(marked, left, top)
    corners = extent(np.concatenate(outline).ravel().tolist()) if outline else (left, top, left, top)
    return Box(corners, name, outline=outline)


def from_run_lengths(counts: Sequence[float], shape: tuple[int, int], max_pixels: int) -> np.ndarray:
    """Bools of `shape`, filled row by row with runs that are false and true in turn."""
    if min(shape) < 1 or math.prod(shape) > max_pixels:
        raise Malformed(f"a mask must have 1 to {max_pixels:,} pixels, not {shape[1]:,} × {shape[0]:,}")
    if min(counts, default=0) < 0 or any(count % 1 for count in counts) or sum(counts) != math.prod(shape):
        raise Malformed(f"a mask's run lengths must be whole numbers that add up to {math.prod(shape):,}")
    return (np.arange(len(counts)) % 2 == 1).repeat(np.array(counts, np.int64)).reshape(shape)


def join_groups(parts: Iterable[tuple[Box, Hashable | None]]) -> list[Box]:
    """One box for the shapes of each group and class. A shape whose group is None stands alone."""
    groups = defaultdict(list)
    for index, (box, group) in enumerate(parts):
        groups[index if group is None else (group, box.name)].append(box)
    return [boxes[0] if len(boxes) == 1 else _joined(boxes) for boxes in groups.values()]


def _joined(boxes: list[Box]) -> Box:
    outline = [points for box in boxes for points in box.outline or [_vertices(box.corners)]]
    return Box(extent([value for box in boxes for value in box.corners]), boxes[0].name, outline=outline)


def _vertices(corners: Corners) -> np.ndarray:
    x0, y0, x1, y1 = corners
    return np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]], np.float64)


def _turned(points: np.ndarray, radians: float) -> np.ndarray:
    centre, cos, sin = points.mean(0), math.cos(radians), math.sin(radians)
    return centre + (points - centre) @ [[cos, sin], [-sin, cos]]
