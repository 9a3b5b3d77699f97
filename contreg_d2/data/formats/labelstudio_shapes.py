"""The `value` of a Label Studio result as boxes."""

import math
from typing import Any

import numpy as np

from contreg_d2.data.findings import Malformed
from contreg_d2.data.formats import parsing, shapes
from contreg_d2.data.formats.labels import Box, around_centre
from contreg_d2.data.formats.regions import find_regions
from contreg_d2.data.formats.tree import Tree


def read_shape(value: dict[str, Any], size: tuple[int, int] | None, tree: Tree) -> list[Box] | None:
    """A box for each of the shape's classes, or None if it is no shape with an area.

    Args:
        size: the image's width and height. Without them the boxes are in shares of it, not in pixels.
    """
    if not value.keys() & {"height", "radiusX", "points", "rle"}:
        return None
    names = [
        parsing.class_name(name, "a label")
        for key, listed in value.items()
        if key.endswith("labels")
        for name in parsing.listed(listed, key)
    ]
    if not names:
        raise Malformed("a shape has no label")
    return [box for name in names for box in _boxes(value, name, size, tree)]


def _boxes(value: dict[str, Any], name: str, size: tuple[int, int] | None, tree: Tree) -> list[Box]:
    scale = size or (1, 1)
    turn = math.radians(parsing.number(value.get("rotation") or 0, "rotation"))
    if not size and (turn or "rle" in value):
        raise Malformed("a turned or painted shape needs original_width and original_height")

    def pair(across: str, down: str) -> list[float]:
        return [
            parsing.number(value.get(key), key) * side / 100
            for key, side in zip((across, down), scale, strict=True)
        ]

    if "rle" in value:
        marked = _brushed(parsing.listed(value["rle"], "rle"), *scale, tree.max_pixels)
        regions = find_regions(marked, tree.options.mask_max_gap)
        return [Box(region.corners, name, outline=region.outline) for region in regions]
    if "points" in value:
        return [
            shapes.polygon(
                [each * scale[i % 2] / 100 for i, each in enumerate(parsing.points(value["points"]))], name
            )
        ]
    x, y = pair("x", "y")
    if "radiusX" in value:
        radius_x, radius_y = pair("radiusX", "radiusY")
        return [shapes.ellipse(x, y, radius_x, radius_y, name, turn)]
    # A rectangle is turned about its first corner.
    (width, height), cos, sin = pair("width", "height"), math.cos(turn), math.sin(turn)
    centre_x, centre_y = x + (width * cos - height * sin) / 2, y + (width * sin + height * cos) / 2
    return [shapes.rectangle(around_centre(centre_x, centre_y, width, height), name, turn)]


def _brushed(rle: list[Any], width: int, height: int, max_pixels: int) -> np.ndarray:
    """H×W bools from a brush's layer: RGBA samples, packed into bits as runs and as literal stretches."""
    if width * height > max_pixels:
        raise Malformed(f"a mask of {width:,} × {height:,} pixels is over the limit of {max_pixels:,}")
    position = 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise Malformed("a brush's rle is cut short")
        return int(bits[position - count : position], 2)

    try:
        bits = "".join(f"{byte:08b}" for byte in bytes(rle))
    except (TypeError, ValueError) as error:
        raise parsing.wrong("rle", "a list of bytes", rle) from error
    samples, sample_bits = take(32), take(5) + 1
    length_bits = [take(4) + 1 for _ in range(4)]
    if samples != 4 * width * height:
        raise Malformed(f"a brush's rle is not that of a {width} × {height} image")
    marked, done = np.zeros(width * height, bool), 0
    while done < samples:
        is_run, length = take(1), take(length_bits[take(2)]) + 1
        for span in [length] if is_run else [1] * length:
            # Alpha is every fourth sample.
            marked[done // 4 : (done + span) // 4] = take(sample_bits) > 127
            done += span
    return marked.reshape(height, width)
