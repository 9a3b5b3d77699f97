"""Pascal VOC: an XML file for each image. Coordinates are taken as written."""

import math
from xml.etree.ElementTree import Element

from contreg_d2.data.findings import Findings, Malformed
from contreg_d2.data.formats import parsing, shapes
from contreg_d2.data.formats.registry import Entry, Labels, read_each, register_format
from contreg_d2.data.formats.shapes import Box, around_centre
from contreg_d2.data.formats.tree import Tree


def recognise(tree: Tree) -> list[str]:
    """The XML files that have an <annotation> element."""
    return tree.showing(".xml", rb"<(\w+:)?annotation[\s>/]")


@register_format("voc", recognise, title="Pascal VOC XML")
def read(tree: Tree, recognised: list[str], findings: Findings) -> Labels:
    """A box for each <object>."""
    return read_each(_read_file, ".xml", tree, recognised, findings)


def _read_file(file: str, tree: Tree, findings: Findings) -> Entry:
    root = parsing.read_xml(tree.root / file, tree.options.encoding)
    if root.tag != "annotation":
        raise Malformed(f"a Pascal VOC file starts with <annotation>, not <{root.tag}>")
    if root.find(".//object") is None and (stray := root.find(".//bndbox")) is not None:
        raise Malformed("a <bndbox> lies in no <object>", _line(stray))
    boxes = []
    for element in root.iter("object"):
        if _text(element, "deleted") != "1":
            with findings.reading(file, _line(element)):
                boxes.append(_box(element, parsing.class_name(element.findtext("name"), "<name>")))
    size = parsing.stated_size(_text(root, "size/width"), _text(root, "size/height"))
    return Entry(tree.image_for(file, _text(root, "filename")), file, boxes, size)


def _box(element: Element, name: str) -> Box:
    boxes = element.findall("bndbox")
    if len(boxes) > 1:
        raise Malformed("an <object> has more than one <bndbox>")
    if boxes:
        x0, y0, x1, y1 = _numbers(boxes[0], "xmin", "ymin", "xmax", "ymax")
        return shapes.rectangle((x0, y0, x1, y1), name, _cvat_rotation(element))
    if (turned := element.find("robndbox")) is not None:  # roLabelImg
        x, y, width, height, angle = _numbers(turned, "cx", "cy", "w", "h", "angle")
        return shapes.rectangle(around_centre(x, y, width, height), name, angle)
    if points := element.findall("polygon/pt"):  # LabelMe's XML, which CVAT writes too
        return shapes.polygon([value for point in points for value in _numbers(point, "x", "y")], name)
    raise Malformed("an <object> has no <bndbox>")


def _cvat_rotation(element: Element) -> float:
    for attribute in element.iterfind("attributes/attribute"):
        if _text(attribute, "name") == "rotation":
            return math.radians(*_numbers(attribute, "value"))
    return 0.0


def _numbers(element: Element, *tags: str) -> list[float]:
    values = []
    for tag in tags:
        child = element.find(tag)
        try:
            values.append(parsing.number(element.findtext(tag), f"<{tag}>"))
        except Malformed as error:
            error.line = _line(element if child is None else child)
            raise
    return values


def _text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _line(element: Element) -> int:
    return int(element.attrib["line"])
