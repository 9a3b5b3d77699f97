"""YOLO: a text file for each image, with a line of `class x y width height` or of a polygon for each box."""

import posixpath
import re

from contreg_d2.data.findings import Findings, Malformed
from contreg_d2.data.formats import parsing
from contreg_d2.data.formats.labels import Box, Corners, Entry, Labels, around_centre, extent
from contreg_d2.data.formats.names import folders, split_named, stem
from contreg_d2.data.formats.registry import register_format
from contreg_d2.data.formats.tree import Tree
from contreg_d2.data.formats.yolo_project import Project, is_names_file, read_project
from contreg_d2.data.records import Category

_LABEL_LINE = re.compile(rb"^[^\w\n]*\d[\d.e+]*([ \t,;]+[-+\d.eE]+){4}", re.MULTILINE)
# Past this, a coordinate is not a little over the edge but in pixels or per cent.
_LARGEST_COORDINATE = 2.0
_MOST_CLASSES = 1_000_000


def recognise(tree: Tree) -> list[str]:
    files = [file for file in _candidates(tree) if _LABEL_LINE.search(parsing.glimpse(tree.root / file))]
    # A table of numbers with no image is a label only among labels; elsewhere it may be a log.
    label_folders = {posixpath.dirname(file) for file in files if tree.has_image_for(file)}
    return [file for file in files if posixpath.dirname(file) in label_folders or "labels" in folders(file)]


@register_format("yolo", recognise, title="YOLO text")
def read(tree: Tree, recognised: list[str], findings: Findings) -> Labels:
    project = read_project(tree, findings)
    files = {*recognised, *filter(tree.has_image_for, _candidates(tree))}
    entries = []
    for file in sorted(files):
        with findings.reading(file):
            boxes = _read_boxes(file, tree, project, findings)
            entries.append(Entry(tree.image_for(file), file, boxes, normalised=True))
    categories = project.categories()
    if not project.names_in:
        findings.note(
            "no data.yaml, classes.txt or .names file was found: classes are named by their numbers"
        )
        ids = {int(box.name) for entry in entries for box in entry.boxes}
        categories = [Category(id, str(id)) for id in sorted(ids)]
    return Labels(entries, categories, project.split_sources)


def holds_boxes(tree: Tree, file: str) -> bool:
    """Whether a file starts like YOLO labels, with a class and shares of an image's size."""
    start = rb"\W*\d+(\.0*)?([ \t]+(0|1|[01]?\.\d+)(e-?\d+)?(?![\d.])){4}"
    return file.lower().endswith(".txt") and bool(re.match(start, parsing.glimpse(tree.root / file)))


def _candidates(tree: Tree) -> list[str]:
    def has_another_use(file: str) -> bool:
        is_readme = posixpath.basename(file).lower().startswith("readme")
        return is_readme or is_names_file(file) or split_named(stem(file), strict=True) is not None

    return [file for file in tree.ending(".txt") if tree.has_image_for(file) or not has_another_use(file)]


def _read_boxes(file: str, tree: Tree, project: Project, findings: Findings) -> list[Box]:
    names = project.names_for(file)
    boxes = []
    for number, line in tree.read_lines(file):
        if not (fields := line.partition("#")[0].split()):
            continue
        with findings.reading(file, number):
            if len(fields) < 5:
                raise parsing.wrong("a line", "`class x y width height`, with spaces between", line)
            values = [parsing.number(field, "each field") for field in fields]
            if project.has_keypoints:
                values = values[:5]
            elif len(values) == 6:
                findings.note("lines whose sixth field, a confidence or track, was ignored", file)
                values = values[:5]
            boxes.append(Box(_corners(values[1:]), _name(values[0], names)))
    return boxes


def _corners(values: list[float]) -> Corners:
    if abs(largest := max(values, key=abs)) > _LARGEST_COORDINATE:
        raise Malformed(f"coordinates must be shares of the image's size, from 0 to 1, not {largest:g}")
    return around_centre(*values) if len(values) == 4 else extent(values)


def _name(value: float, names: dict[int, str] | None) -> str:
    if not value.is_integer() or not 0 <= value < _MOST_CLASSES:
        raise Malformed(f"the class must be a whole number from 0, not {value:g}")
    if not names:
        return str(int(value))
    if value not in names:
        raise Malformed(f"class {value:g} has no name: the names are numbered {min(names)} to {max(names)}")
    return names[int(value)]
