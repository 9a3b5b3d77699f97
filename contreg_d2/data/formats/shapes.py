"""What labelling tools draw or paint, as boxes with their outlines. Angles are clockwise radians."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import cv2
import numpy as np
from scipy import ndimage

from contreg_d2.data.findings import Malformed
from contreg_d2.runtime.outlines import Mask

Corners = tuple[float, float, float, float]
_ELLIPSE_POINTS = 32
NOISE = 8  # of 255: what compression leaves on the background
_FAINT = 31  # of 255: a patch no brighter is no defect beside a bright one
_LEAST_FAINT_AREA = 16  # pixels; a smaller faint patch is a stray touch of the brush


@dataclass(frozen=True)
class Box:
    """One defect, as its label states it.

    Attributes:
        corners: x0, y0, x1, y1 in pixels, or in shares of the image if its entry is `normalised`.
        name: its class.
        crowd: COCO's `iscrowd`, a region that is neither a target nor a false alarm.
        outline: its polygons, if it has any: each K×2 points (x, y), in the units of `corners`.
        area: COCO's `area` in square pixels, or 0 where the label states none.
    """

    corners: Corners
    name: str
    crowd: bool = False
    outline: Sequence[np.ndarray] = field(default=(), compare=False)
    area: float = field(default=0.0, compare=False)


def extent(coordinates: Sequence[float]) -> Corners:
    """The box around x0, y0, x1, y1, ..."""
    if not coordinates or len(coordinates) % 2:
        raise Malformed(f"an outline needs x, y pairs, but has {len(coordinates)} numbers")
    xs, ys = coordinates[0::2], coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def around_centre(x: float, y: float, width: float, height: float) -> Corners:
    """The corners of a box with this centre and size."""
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def look_like_corners(numbers: np.ndarray, telling: np.ndarray) -> bool:
    """Whether N×4 numbers, which should each be a place and a size, are pairs of corners instead.

    Args:
        telling: N bools, true where something speaks for corners, as when the box would leave the image.
    """
    return bool(len(numbers) and (numbers[:, 2:] > numbers[:, :2]).all() and telling.mean() >= 0.2)


def polygon(coordinates: Sequence[float], name: str) -> Box:
    """The polygon x0, y0, x1, y1, ..."""
    corners = extent(coordinates)
    return Box(corners, name, outline=[np.reshape(coordinates, (-1, 2))] if len(coordinates) >= 6 else [])


def rectangle(corners: Corners, name: str, radians: float = 0.0) -> Box:
    """A rectangle, turned about its centre. An upright one needs no outline."""
    if not radians:
        return Box(corners, name)
    x0, y0, x1, y1 = corners
    cos, sin = abs(math.cos(radians)), abs(math.sin(radians))
    width, height = abs(x1 - x0), abs(y1 - y0)
    sides = width * cos + height * sin, width * sin + height * cos
    upright = around_centre((x0 + x1) / 2, (y0 + y1) / 2, *sides)
    return Box(upright, name, outline=[_turned(_vertices(corners), radians)])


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
    outline = _trace(marked, left, top)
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


@dataclass(frozen=True)
class Region:
    """The pixels of one defect.

    Attributes:
        corners: the box around them: x0, y0, x1, y1.
        area: their number.
        outline: K×2 polygons that together cover exactly those pixels.
        pieces: the number of its connected parts.
    """

    corners: Corners
    area: int
    outline: list[np.ndarray]
    pieces: int


def find_regions(marked: np.ndarray, max_gap: int) -> list[Region]:
    """The 8-connected regions of H×W bools. Those with at most `max_gap` pixels between them are one."""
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
        outline = _trace(own, left + x, top + y)
        points = np.concatenate(outline)
        (x0, y0), (x1, y1) = points.min(0).tolist(), points.max(0).tolist()
        pieces = cv2.connectedComponents(own.view(np.uint8))[0] - 1
        regions.append(Region((x0, y0, x1, y1), int(own.sum()), outline, pieces))
    return sorted(regions, key=lambda region: (region.corners[1], region.corners[0]))


def above_half(strength: np.ndarray) -> np.ndarray:
    """H×W bools from soft levels of 0 to 255.

    Each patch is cut at half its own peak, so that a faint defect is not lost beside a bright one.
    """
    if 0 < (top := int(strength.max())) <= _FAINT:
        strength = strength.astype(np.int16) * 255 // top
    patches, _ = ndimage.label(strength > NOISE, np.ones((3, 3)))
    inside, bright = np.zeros(strength.shape, bool), strength.max() / 2
    for number, window in enumerate(ndimage.find_objects(patches), 1):
        own = np.where(patches[window] == number, strength[window], 0)
        core = own > (peak := own.max()) / 2
        if peak > bright or (peak > _FAINT and core.sum() >= _LEAST_FAINT_AREA):
            inside[window] |= core
    return inside


def outer_edges(outline: list[np.ndarray]) -> list[np.ndarray]:
    """An outline that was traced in strips, as a polygon around each piece. Any other stays as it is."""
    if len(outline) < 2 or not all(
        ((own == np.roll(own, 1, 0)).any(1) & (own % 1 == 0).all(1)).all() for own in outline
    ):
        return outline
    points = np.concatenate(outline).astype(int)
    (left, top), (width, height) = points.min(0), np.ptp(points, 0)
    marked = Mask.of_outline([own - (left, top) for own in outline], height, width).pixels(height, width)
    outer = _trace(marked, left, top, holes=False)
    return outer if len(outer) < len(outline) else outline


def _trace(marked: np.ndarray, left: float, top: float, holes: bool = True) -> list[np.ndarray]:
    """K×2 polygons whose union is the true pixels of an H×W array that lies at `left`, `top`."""
    marked = np.ascontiguousarray(marked, np.uint8)
    x, y, width, height = cv2.boundingRect(marked)
    if not width:
        return []
    # OpenCV goes through pixel centres. At twice the size, each of those is next to one pixel corner.
    doubled = marked[y : y + height, x : x + width].repeat(2, 0).repeat(2, 1)
    contours, (links,) = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    # A polygon has no holes, so a cut along the top of each hole opens it.
    cuts = {contour[:, 0, 1].min() + 1 for contour, link in zip(contours, links, strict=True) if link[3] >= 0}
    polygons = [
        (contour[:, 0] + 1) // 2 + np.array([left + x, top + y + start // 2], np.float64)
        for start, end in pairwise([0, *sorted(cuts) * holes, len(doubled)])
        for contour in cv2.findContours(doubled[start:end], cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    ]
    return [points[(points != np.roll(points, 1, 0)).any(1)] for points in polygons]
