"""The box of a COCO annotation: its `bbox`, unless its own polygon shows that to be wrong."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from contreg_d2.data.findings import Malformed
from contreg_d2.data.formats import parsing, shapes
from contreg_d2.data.formats.labels import Box, Corners, extent, look_like_corners
from contreg_d2.runtime.imaging.images import DEFAULT_MAX_PIXELS

_LEAST_AGREEMENT = 0.5  # IoU


@dataclass(frozen=True)
class Geometry:
    """An annotation's `bbox` as corners, the box around its polygons, and its outline in K×2 points."""

    bbox: Corners
    around_polygon: Corners | None
    outline: Sequence[np.ndarray] = field(default=(), compare=False)

    def outline_of(self, corners: Corners) -> Sequence[np.ndarray]:
        """The outline, unless it lies elsewhere than the box that was chosen."""
        if not self.outline:
            return ()
        around = extent(np.concatenate(self.outline).ravel().tolist())
        return self.outline if _overlap(around, corners) >= _LEAST_AGREEMENT else ()


def read_geometry(annotation: dict[str, Any], max_pixels: int = DEFAULT_MAX_PIXELS) -> Geometry:
    """The shapes of one item of "annotations". A run-length mask of over `max_pixels` is not decoded."""
    segmentation = annotation.get("segmentation")
    drawn = _polygons(segmentation)
    around_polygon = drawn.corners if drawn else None
    drawn = drawn or _mask(segmentation, max_pixels)
    outline = drawn.outline if drawn else ()
    if not annotation.get("bbox") and drawn:
        return Geometry(drawn.corners, None, outline)
    bbox = parsing.numbers(annotation.get("bbox"), "bbox")
    if len(bbox) != 4:
        raise parsing.wrong("bbox", "[x, y, width, height]", bbox)
    x, y, width, height = bbox
    if annotation.get("bbox_mode") == 0:  # Detectron2's mark for corners
        return Geometry((x, y, width, height), around_polygon, outline)
    # CVAT stores a turned box unturned, with the angle beside it.
    attributes = annotation.get("attributes")
    degrees = attributes.get("rotation") if isinstance(attributes, dict) and not around_polygon else 0
    turn = math.radians(degrees) if isinstance(degrees, int | float) and abs(degrees) <= 360 else 0
    box = shapes.rectangle((x, y, x + width, y + height), "", turn)
    return Geometry(box.corners, around_polygon, outline or box.outline)


def best_corners(geometries: list[Geometry]) -> list[Corners]:
    """The box of each annotation of a file.

    A `bbox` is computed from its polygon, sometimes wrongly, so the polygon wins a disagreement.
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


def hold_corners(annotations: list[dict[str, Any]], sizes: list[tuple[int, int] | None]) -> bool:
    """Whether a file's `bbox`es look like x0, y0, x1, y1, by their `area` or their images' `sizes`."""
    rows, telling = [], []
    for annotation, size in zip(annotations, sizes, strict=True):
        if annotation.get("bbox") and annotation.get("bbox_mode") != 0:
            x, y, right, bottom = parsing.numbers(annotation["bbox"], "bbox")
            area, between = annotation.get("area"), (right - x) * (bottom - y)
            fits_area = bool(x or y) and type(area) in (int, float) and area in (between, round(between))
            rows.append([x, y, right, bottom])
            overruns = (
                size is not None
                and right <= size[0] + 1
                and bottom <= size[1] + 1
                and (x + right > size[0] + 1 or y + bottom > size[1] + 1)
            )
            telling.append(fits_area or overruns)
    return look_like_corners(np.array(rows).reshape(-1, 4), np.array(telling))


def _polygons(segmentation: Any) -> Box | None:
    """None for run-length masks, and for polygons that are empty, broken or within a pixel."""
    if not isinstance(segmentation, list) or not segmentation:
        return None
    try:
        lists = segmentation if isinstance(segmentation[0], list) else [segmentation]
        outline = [np.array(values, np.float64).reshape(-1, 2) for values in lists if len(values) >= 6]
        points = np.concatenate(outline)
    except (TypeError, ValueError, OverflowError):
        return None
    x0, y0, x1, y1 = extent(points.ravel().tolist())
    has_extent = min(x1 - x0, y1 - y0) > 0 and max(x1 - x0, y1 - y0) > 1
    return Box((x0, y0, x1, y1), "", outline=outline) if has_extent and np.isfinite(points).all() else None


def _mask(segmentation: Any, max_pixels: int) -> Box | None:
    """None unless it is a whole run-length mask that marks something."""
    try:
        (height, width), counts = map(int, segmentation["size"]), segmentation["counts"]
        counts = _unpacked(counts) if isinstance(counts, str) else counts
        box = shapes.painted(shapes.from_run_lengths(counts, (width, height), max_pixels).T, "")
    except (Malformed, TypeError, ValueError, KeyError, OverflowError):
        return None
    return box if box.outline else None


def _unpacked(text: str) -> list[int]:
    """COCO's compressed run lengths. pycocotools would leave pixels unset if they fell short."""
    counts: list[int] = []
    # A number is five bits a letter, lowest first, and is the change from the number two before it.
    for letters in re.findall(r"[P-o]{0,12}[0-O]", text):
        count = sum(((ord(letter) - 48) & 31) << 5 * place for place, letter in enumerate(letters))
        count -= (count >> 5 * len(letters) - 1) << 5 * len(letters)
        counts.append(count + (counts[-2] if len(counts) > 2 else 0))
    return counts


def _overlap(first: Corners, second: Corners) -> float:
    """IoU with a margin of a pixel, so that rounding does not set two small boxes apart."""

    def area(x0: float, y0: float, x1: float, y1: float) -> float:
        return max(0.0, x1 - x0 + 2) * max(0.0, y1 - y0 + 2)

    shared = area(*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:]))
    return shared / (area(*first) + area(*second) - shared)
