"""A defect's length, width and area, measured on its outline or else on its box."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .outlines import Mask, signed_area

_LEAST_SPAN = 0.5  # a mask that spans less of its box's longer side is no outline of what the box holds
_ROUNDING = 1 - math.pi / 4  # what round ends take from a strip's area, in squares of its width
_STEPS = 1.5  # pixels by which the steps of a slanted edge may stray from a straight line
# Shares of its convex hull that a shape fills: up to the first it bends, and from the second it is a patch,
# whose ragged edge says nothing of its length.
_SOLIDITIES = (0.55, 0.75)
_MOST_BRIDGED = 32


class Size(NamedTuple):
    """In pixels, and square pixels for the area.

    Attributes:
        span: the share of its box's longer side that the mask spans, or 0 if the box itself was measured.
    """

    length: float
    width: float
    area: float
    span: float


def measure(box: Sequence[float], mask: Mask | None) -> Size:
    """The size of the defect within the corners `box`: that of its mask, if it has a fit one."""
    sides = box[2] - box[0], box[3] - box[1]
    if mask:
        axis, around = int(sides[1] > sides[0]), mask.box
        if (span := (around[axis + 2] - around[axis]) / sides[axis]) >= _LEAST_SPAN:
            return Size(*_measure_outline(mask), min(span, 1))
    return Size(max(sides), min(sides), sides[0] * sides[1], 0)


@lru_cache(32)  # the weak detections around a defect mostly have its mask
def _measure_outline(mask: Mask) -> tuple[float, float, float]:
    """The length, the width and the area.

    The length is the distance between the two farthest points. For a shape that bends, it is that of a strip
    with the mask's area and perimeter, plus the gaps between its pieces. The width is that of a round-ended
    strip with this length and area, so both are a round pit's diameter.
    """
    import shapely  # only a bundle with masks has it

    rings, area = mask.polygons(), mask.area
    edges = np.array([shapely.linestrings(np.vstack([ring, ring[:1]])) for ring in rings])
    hull = shapely.convex_hull(shapely.multilinestrings(edges))
    corners = shapely.get_coordinates(hull) @ [1, 1j]
    across = float(abs(corners[:, None] - corners).max())
    # A rough edge adds to the perimeter, but not to the length.
    roughness = max(_STEPS, area / shapely.length(edges).sum() / 2)
    half = shapely.length(shapely.simplify(edges, roughness, preserve_topology=False)).sum() / 2
    along = (half + math.sqrt(max(0, half**2 - 4 * area))) / 2
    if len(rings) > 1:
        areas = np.array([signed_area(ring) for ring in rings])
        pieces = edges[np.argsort(-areas)[: min(_MOST_BRIDGED, (areas > 0).sum())]]
        along += _shortest_links(shapely.distance(pieces[:, None], pieces))
    length = across + max(0, along - across) * float(np.interp(area / hull.area, _SOLIDITIES, (1, 0)))
    return length, (length - math.sqrt(length**2 - 4 * _ROUNDING * area)) / (2 * _ROUNDING), area


def _shortest_links(gaps: np.ndarray) -> float:
    """The length of the minimum spanning tree of N×N distances."""
    linked, total = np.arange(len(gaps)) == 0, 0.0
    while not linked.all():
        reach = np.where(linked, np.inf, gaps[linked].min(0))
        linked[reach.argmin()], total = True, total + reach.min()
    return float(total)
