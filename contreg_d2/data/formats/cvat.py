"""CVAT's own XML, "CVAT for images": one file that lists every image of a task or project."""

import math
import posixpath
import re
from xml.etree.ElementTree import Element

from contreg_d2.data.findings import Findings, Malformed
from contreg_d2.data.formats import parsing, shapes
from contreg_d2.data.formats.names import split_named, split_of_file, split_of_folder, stem
from contreg_d2.data.formats.registry import Entry, Labels, categories_by_name, register_format
from contreg_d2.data.formats.shapes import Box
from contreg_d2.data.formats.tree import Tree

_MAX_BYTES = 256 * 2**20


def recognise(tree: Tree) -> list[str]:
    """The XML files that have CVAT's root element."""
    return tree.showing(".xml", rb"(?s)<annotations[\s>].*<(meta>|image\s|track\s)")


# After COCO and the like, since people keep the tool's own export beside the one that they train on.
@register_format("cvat", recognise, title="CVAT XML", priority=-1)
def read(tree: Tree, recognised: list[str], findings: Findings) -> Labels:
    """The shapes of each image. Its `subset` is its split."""
    entries = []
    # A file that is damaged beyond recognition must not make a whole split vanish.
    namesakes = [file for file in tree.ending(".xml") if stem(file) == "annotations"]
    for file in sorted({*recognised, *namesakes}):
        with findings.reading(file):
            root = parsing.read_xml(tree.root / file, tree.options.encoding, _MAX_BYTES)
            if root.tag != "annotations":
                raise Malformed(f"a CVAT file starts with <annotations>, not <{root.tag}>")
            if root.find("track") is not None:
                raise Malformed('holds the tracks of a video; export it as "CVAT for images"')
            for image in root.iterfind("image"):
                with findings.reading(file, int(image.attrib["line"])):
                    entries.append(_read_image(image, file, tree, findings))
    return Labels(entries, categories_by_name(entries), lists_every_image=True, other_files=recognised)


def _read_image(image: Element, file: str, tree: Tree, findings: Findings) -> Entry:
    name, subset = image.get("name", "").strip(), image.get("subset", "")
    if not name:
        raise Malformed("an <image> has no name")
    split = split_named(subset) or split_of_file(file)
    # A project's images lie in a folder for each subset, which their names leave out.
    path = tree.image_named(posixpath.join(subset, name), file, split)
    if path is None or (split_named(subset) and split_of_folder(path, strict=True) not in (None, split)):
        raise Malformed(f"the image {name} is missing")
    entry = Entry(path, file, split=split)
    entry.stated_size = parsing.stated_size(image.get("width"), image.get("height"))
    parts = []
    unread: list[tuple[float, float] | None] = []
    for element in image:
        with findings.reading(file, int(element.attrib["line"])):
            label = parsing.class_name(element.get("label"), f"the label of a <{element.tag}>")
            if box := _shape(element, label, tree.max_pixels):
                group = element.get("group_id")
                parts.append((box, None if group == "0" else group))
            elif element.tag != "tag":
                # A skeleton holds its points as children.
                points = [value for each in element.iter("points") for value in _series(each, "points")]
                unread += list(zip(points[::2], points[1::2], strict=False)) or [None]
            else:
                entry.add_tags([label])
    entry.boxes = shapes.join_groups(parts)
    entry.leave_out_unless_covered(unread)
    return entry


def _shape(element: Element, label: str, max_pixels: int) -> Box | None:
    def numbers(*names: str) -> list[float]:
        return [parsing.number(element.get(name), f"{name} of a <{element.tag}>") for name in names]

    turn = math.radians(parsing.number(element.get("rotation", 0), "rotation"))
    match element.tag:
        case "box":
            x0, y0, x1, y1 = numbers("xtl", "ytl", "xbr", "ybr")
            return shapes.rectangle((x0, y0, x1, y1), label, turn)
        case "ellipse":
            x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
            return shapes.ellipse(x, y, radius_x, radius_y, label, turn)
        case "polygon":
            return shapes.polygon(_series(element, "points"), label)
        case "polyline":
            return shapes.line(_series(element, "points"), label)
        case "mask":
            left, top, width, height = numbers("left", "top", "width", "height")
            marked = shapes.from_run_lengths(_series(element, "rle"), (int(height), int(width)), max_pixels)
            return shapes.painted(marked, label, left, top)
    return None


def _series(element: Element, name: str) -> list[float]:
    return parsing.numbers(re.findall(r"[^,;\s]+", element.get(name, "")), name)
