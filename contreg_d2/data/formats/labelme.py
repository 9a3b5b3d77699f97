"""LabelMe: a JSON file for each image. Every shape that has an extent becomes the box around it."""

import base64
import io
import math
import posixpath
from typing import Any

import numpy as np
from PIL.PngImagePlugin import PngImageFile

from contreg_d2.data.findings import Findings, Malformed
from contreg_d2.data.formats import parsing, shapes
from contreg_d2.data.formats.registry import NO_AREA, Entry, Labels, read_each, register_format
from contreg_d2.data.formats.shapes import Box, Corners, extent
from contreg_d2.data.formats.tree import MODEL_LABELLED, Tree
from contreg_d2.runtime.imaging.images import IMAGE_SUFFIXES

_NOT_CLASSES = ("__ignore__", "_background_")


def recognise(tree: Tree) -> list[str]:
    """The JSON files that have LabelMe's keys."""
    return tree.showing(".json", rb'"(shapes|imagePath)"\s*:')


@register_format("labelme", recognise, title="LabelMe JSON")
def read(tree: Tree, recognised: list[str], findings: Findings) -> Labels:
    """A box for each shape, or for each group of shapes."""
    return read_each(_read_file, ".json", tree, recognised, findings)


def _read_file(file: str, tree: Tree, findings: Findings) -> Entry:
    content = parsing.mapping(tree.read_json(file), "a LabelMe file")
    parts, points, doubt = [], [], ""
    for index, shape in enumerate(parsing.listed(content.get("shapes"), '"shapes"')):
        with findings.reading(file, part=f"shapes[{index}]"):
            shape = parsing.mapping(shape, "a shape")
            name, group = parsing.class_name(shape.get("label"), "label"), shape.get("group_id")
            if name in _NOT_CLASSES:
                findings.note(f"shapes dropped because they are labelled {name}", file)
            elif shape.get("shape_type") in ("point", "points"):
                findings.note("points dropped because they have no extent", file)
                points += parsing.points(shape.get("points"))
                doubt = NO_AREA
            else:
                parts.append(
                    (_box(shape, name, tree.max_pixels), None if group in (None, "") else str(group))
                )
    size = parsing.stated_size(content.get("imageWidth"), content.get("imageHeight"))
    entry = Entry(_image(content, file, tree, findings), file, shapes.join_groups(parts), size, doubt=doubt)
    flags = content["flags"] if isinstance(content.get("flags"), dict) else {}
    entry.add_tags(flag for flag, on in flags.items() if on and flag != MODEL_LABELLED)
    if parts:
        entry.leave_out_unless_covered(zip(points[::2], points[1::2], strict=True))
    return entry


def _image(content: dict[str, Any], file: str, tree: Tree, findings: Findings) -> str:
    stated = content["imagePath"] if isinstance(content.get("imagePath"), str) else ""
    embedded = content.get("imageData")
    try:
        image = tree.image_for(file, stated)
        # One that another label brought along is that label's, whatever it is called.
        if not embedded or image not in tree.embedded:
            return image
    except Malformed:
        if not embedded:
            raise
    try:
        pixels = base64.b64decode(embedded.rpartition(",")[2])
    except (AttributeError, ValueError) as error:
        raise Malformed("its image is missing, and imageData is not valid base64") from error
    suffix = posixpath.splitext(stated)[1]
    image = posixpath.splitext(file)[0] + (suffix if suffix.lower() in IMAGE_SUFFIXES else ".png")
    tree.add_image(image, pixels)
    findings.note(f"images taken from imageData, and kept in {tree.embedded[image].parents[1]}", file)
    return image


def _box(shape: dict[str, Any], name: str, max_pixels: int) -> Box:
    points = parsing.points(shape.get("points"))
    if shape.get("mask"):
        return _painted(shape["mask"], extent(points), name, max_pixels)
    match shape.get("shape_type"):
        case "circle":
            if len(points) != 4:
                raise Malformed("a circle needs two points: its centre and one on its rim")
            radius = math.dist(points[:2], points[2:])
            return shapes.ellipse(points[0], points[1], radius, radius, name)
        case "line" | "linestrip":
            return shapes.line(points, name)
        case "rectangle" | "mask":
            return Box(extent(points), name)
    return shapes.polygon(points, name)


def _painted(encoded: Any, corners: Corners, name: str, max_pixels: int) -> Box:
    """A PNG in base64, whose first and last pixels are at `corners`."""
    try:
        image = PngImageFile(io.BytesIO(base64.b64decode(encoded)))
        if math.prod(image.size) > max_pixels:
            raise Malformed(f"a mask is over the limit of {max_pixels:,} pixels")
        marked = np.asarray(image.convert("L")) > 0
    except (OSError, SyntaxError, TypeError, ValueError) as error:
        raise Malformed(f"a mask must be a whole PNG in base64: {error}") from error
    # A script that resizes a data set moves the corners, and leaves the PNG as it was.
    scale = (np.subtract(corners[2:], corners[:2]).round() + 1) / image.size
    outline = [points * scale + np.floor(corners[:2]) for points in shapes.painted(marked, name).outline]
    return Box(
        extent(np.concatenate(outline).ravel().tolist()) if outline else corners, name, outline=outline
    )
