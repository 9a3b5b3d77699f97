"""The box of a COCO annotation: its `bbox`, unless its own polygon shows that to be wrong."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from contreg_d2.data.findings import Malformed
from contreg_d2.data.formats import parsing
from contreg_d2.data.formats.labels import Corners, around_rotated, extent

_LEAST_AGREEMENT = 0.5  # IoU


@dataclass(frozen=True)
class Geometry:
    bbox: Corners
    around_polygon: Corners | None


def read_geometry(annotation: dict[str, Any]) -> Geometry:
    outline = annotation.get("segmentation")
    around_polygon = _around_polygons(outline)
    if not annotation.get("bbox") and around_polygon:
        return Geometry(around_polygon, None)
    bbox = parsing.numbers(annotation.get("bbox"), "bbox")
    if len(bbox) != 4:
        raise parsing.wrong("bbox", "[x, y, width, height]", bbox)
    x, y, width, height = bbox
    if annotation.get("bbox_mode") == 0:  # Detectron2's mark for corners
        return Geometry((x, y, width, height), around_polygon)
    # CVAT stores a turned box unturned, with the angle beside it.
    attributes = annotation.get("attributes")
    degrees = attributes.get("rotation") if isinstance(attributes, dict) and not around_polygon else 0
    turn = math.radians(degrees) if isinstance(degrees, int | float) and abs(degrees) <= 360 else 0
    return Geometry(around_rotated((x, y, x + width, y + height), turn), around_polygon)


def best_corners(geometries: list[Geometry]) -> list[Corners]:
    """A `bbox` is computed from its polygon, sometimes wrongly, so the polygon wins a disagreement.

    Not so a polygon that comes with many different boxes: that is a converter's placeholder.
    """
    boxes_of = defaultdict(set)
    for geometry in geometries:
        boxes_of[geometry.around_polygon].add(geometry.bbox)
    return [
        drawn
        if (drawn := geometry.around_polygon)
        and len(boxes_of[drawn]) == 1
        and _overlap(drawn, geometry.bbox) < _LEAST_AGREEMENT
        else geometry.bbox
        for geometry in geometries
    ]


def _around_polygons(outline: Any) -> Corners | None:
    """None for run-length masks, and for polygons that are empty, broken or within a pixel."""
    if not isinstance(outline, list) or not outline:
        return None
    try:
        polygons = outline if isinstance(outline[0], list) else [outline]
        values = [float(value) for polygon in polygons if len(polygon) >= 6 for value in polygon]
        x0, y0, x1, y1 = extent(values)
    except (Malformed, TypeError, ValueError, OverflowError):
        return None
    has_extent = min(x1 - x0, y1 - y0) > 0 and max(x1 - x0, y1 - y0) > 1
    return (x0, y0, x1, y1) if has_extent and math.isfinite(sum(values)) else None


def _overlap(first: Corners, second: Corners) -> float:
    """IoU with a margin of a pixel, so that rounding does not set two small boxes apart."""

    def area(x0: float, y0: float, x1: float, y1: float) -> float:
        return max(0.0, x1 - x0 + 2) * max(0.0, y1 - y0 + 2)

    shared = area(*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:]))
    return shared / (area(*first) + area(*second) - shared)
