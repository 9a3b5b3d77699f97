"""LabelMe: a JSON file for each image. Every shape that has an extent becomes the box around it."""

import math
import re
from typing import Any

from contreg_d2.data.findings import Findings, Malformed
from contreg_d2.data.formats import parsing
from contreg_d2.data.formats.labels import Box, Corners, Entry, Labels, around_centre, extent
from contreg_d2.data.formats.per_image import read_each
from contreg_d2.data.formats.registry import register_format
from contreg_d2.data.formats.tree import Tree

_NOT_CLASSES = ("__ignore__", "_background_")


def recognise(tree: Tree) -> list[str]:
    keys = re.compile(rb'"(shapes|imagePath)"\s*:')
    return [file for file in tree.ending(".json") if keys.search(parsing.glimpse(tree.root / file))]


@register_format("labelme", recognise, title="LabelMe JSON")
def read(tree: Tree, recognised: list[str], findings: Findings) -> Labels:
    return read_each(_read_file, ".json", tree, recognised, findings)


def _read_file(file: str, tree: Tree, findings: Findings) -> Entry:
    content = parsing.mapping(tree.read_json(file), "a LabelMe file")
    boxes = []
    for index, shape in enumerate(parsing.listed(content.get("shapes"), '"shapes"')):
        with findings.reading(file, part=f"shapes[{index}]"):
            shape = parsing.mapping(shape, "a shape")
            name = parsing.class_name(shape.get("label"), "label")
            if name in _NOT_CLASSES:
                findings.note(f"shapes dropped because they are labelled {name}", file)
            elif shape.get("shape_type") in ("point", "points"):
                findings.note("points dropped because they have no extent", file)
            else:
                boxes.append(Box(_corners(shape), name))
    stated = content.get("imagePath")
    image = tree.image_for(file, stated if isinstance(stated, str) else "")
    return Entry(
        image, file, boxes, parsing.stated_size(content.get("imageWidth"), content.get("imageHeight"))
    )


def _corners(shape: dict[str, Any]) -> Corners:
    points = [parsing.numbers(point, "a point") for point in parsing.listed(shape.get("points"), "points")]
    if any(len(point) != 2 for point in points):
        raise parsing.wrong("points", "a list of [x, y]", points)
    if shape.get("shape_type") == "circle":
        if len(points) != 2:
            raise Malformed("a circle needs two points: its centre and one on its rim")
        diameter = 2 * math.dist(*points)
        return around_centre(points[0][0], points[0][1], diameter, diameter)
    x0, y0, x1, y1 = extent([value for point in points for value in point])
    if shape.get("shape_type") in ("line", "linestrip") and (x0, y0) != (x1, y1):
        # A level scratch is as real as a slanted one, so a line is at least a pixel thick.
        return around_centre((x0 + x1) / 2, (y0 + y1) / 2, max(x1 - x0, 1), max(y1 - y0, 1))
    return x0, y0, x1, y1
