"""YOLO: a text file for each image, with a line of `class x y width height` or of a polygon for each box."""

import posixpath
import re

import numpy as np

from contreg_d2.data.findings import Findings, Malformed
from contreg_d2.data.formats import parsing
from contreg_d2.data.formats.labels import Box, Entry, Labels, around_centre, look_like_corners
from contreg_d2.data.formats.names import folders, split_named, stem
from contreg_d2.data.formats.registry import register_format
from contreg_d2.data.formats.shapes import polygon
from contreg_d2.data.formats.tree import Tree
from contreg_d2.data.formats.yolo_project import Project, check_prelabels, is_names_file, read_project
from contreg_d2.data.records import Category

_LABEL_LINE = re.compile(rb"^[^\w\n]*\d[\d.e+]*([ \t,;]+[-+\d.eE]+){4}", re.MULTILINE)
# Past this, a coordinate is not a little over the edge but in pixels or per cent.
_LARGEST_COORDINATE = 2.0
_MOST_CLASSES = 1_000_000
_DOTA_LINE = re.compile(r"imagesource:|(-?[\d.]+\s+){8}[^\W\d]\S*(\s+\d)?$")

_Lines = list[tuple[int, list[float]]]  # each line's number and values
_KEYPOINT_MARGIN = 1.2  # keypoints may lie a little outside their box
_LEAST_INSIDE = 0.9


def recognise(tree: Tree) -> list[str]:
    """The text files that have a line of numbers, and an image or a place among other labels."""
    files = [file for file in _candidates(tree) if _LABEL_LINE.search(parsing.glimpse(tree.root / file))]
    # A table of numbers with no image is a label only among labels; elsewhere it may be a log.
    label_folders = {posixpath.dirname(file) for file in files if tree.has_image_for(file)}
    return [file for file in files if posixpath.dirname(file) in label_folders or "labels" in folders(file)]


@register_format("yolo", recognise, title="YOLO text")
def read(tree: Tree, recognised: list[str], findings: Findings) -> Labels:
    """A box for each line, under the names and splits of data.yaml or its like."""
    project = read_project(tree, findings)
    lines, entries = {}, []
    for file in sorted({*recognised, *filter(tree.has_image_for, _candidates(tree))}):
        with findings.reading(file):
            lines[file] = _read_numbers(file, tree, findings)
    rows = [values[1:] for own in lines.values() for _, values in own]
    if not project.has_keypoints and not project.has_polygons and _hold_keypoints([r for r in rows if r[5:]]):
        project.has_keypoints = True
        findings.note(
            "the lines look like a box followed by keypoints, so only the box is read; if they are "
            "polygons, put `task: segment` in data.yaml"
        )
    _note_corners(np.array([row for row in rows if len(row) == 4]).reshape(-1, 4), findings)
    for file, own in lines.items():
        boxes = _boxes(file, own, project, findings)
        with findings.reading(file):
            entries.append(Entry(tree.image_for(file), file, boxes, normalised=True))
    categories = project.categories()
    if not project.names_in:
        findings.note(
            "no data.yaml, classes.txt or .names file was found: classes are named by their numbers"
        )
        ids = {int(box.name) for entry in entries for box in entry.boxes}
        categories = [Category(id, str(id)) for id in sorted(ids)]
    records = check_prelabels(project, lines, tree, findings)
    return Labels(entries, categories, project.split_sources, other_files=records)


def holds_boxes(tree: Tree, file: str) -> bool:
    """Whether a file starts like YOLO labels, with a class and shares of an image's size."""
    start = rb"\W*\d+(\.0*)?([ \t]+(0|1|[01]?\.\d+)(e-?\d+)?(?![\d.])){4}"
    return file.lower().endswith(".txt") and bool(re.match(start, parsing.glimpse(tree.root / file)))


def _candidates(tree: Tree) -> list[str]:
    def has_another_use(file: str) -> bool:
        is_readme = posixpath.basename(file).lower().startswith("readme")
        return is_readme or is_names_file(file) or split_named(stem(file), strict=True) is not None

    return [file for file in tree.ending(".txt") if tree.has_image_for(file) or not has_another_use(file)]


def _read_numbers(file: str, tree: Tree, findings: Findings) -> _Lines:
    lines = []
    for number, line in tree.read_lines(file):
        if not (fields := line.partition("#")[0].split()):
            continue
        if _DOTA_LINE.match(line):
            raise Malformed(
                "holds DOTA's rotated boxes, which are not read; convert them to YOLO's oriented boxes"
            )
        with findings.reading(file, number):
            if len(fields) >= 5 and any(re.fullmatch(r"-?\d+,\d+", field) for field in fields):
                raise Malformed("has decimal commas; write decimal points, as in 0.25")
            if len(fields) < 5:
                raise parsing.wrong("a line", "`class x y width height`, with spaces between", line)
            lines.append((number, [parsing.number(field, "each field") for field in fields]))
    return lines


def _boxes(file: str, lines: _Lines, project: Project, findings: Findings) -> list[Box]:
    names = project.names_for(file)
    boxes = []
    for number, (label, *values) in lines:
        with findings.reading(file, number):
            if len(values) == 5 and not project.has_keypoints:
                findings.note("lines whose sixth field, a confidence or track, was ignored", file)
            if len(values) == 5 or project.has_keypoints:
                values = values[:4]
            if abs(largest := max(values, key=abs)) > _LARGEST_COORDINATE:
                raise Malformed(
                    f"coordinates must be shares of the image's size, from 0 to 1, not {largest:g}"
                )
            name = _name(label, names)
            boxes.append(Box(around_centre(*values), name) if len(values) == 4 else polygon(values, name))
    return boxes


def _note_corners(rows: np.ndarray, findings: Findings) -> None:
    overrun = (np.abs(rows[:, :2] - 0.5) + rows[:, 2:] / 2 > 0.51).any(1)
    if look_like_corners(rows, overrun):
        findings.note(
            f"the lines look like corners, `class x0 y0 x1 y1`, since {overrun.sum():,} of {len(rows):,} "
            "boxes leave the image; they are read as `class x y width height`, so convert them if so"
        )


def _name(value: float, names: dict[int, str] | None) -> str:
    if not value.is_integer() or not 0 <= value < _MOST_CLASSES:
        raise Malformed(f"the class must be a whole number from 0, not {value:g}")
    if not names:
        return str(int(value))
    if value not in names:
        raise Malformed(f"class {value:g} has no name: the names are numbered {min(names)} to {max(names)}")
    return names[int(value)]


def _hold_keypoints(lines: list[list[float]]) -> bool:
    """Whether lines of more than four coordinates are a box and its keypoints, rather than a polygon."""
    if len({len(line) for line in lines}) != 1:
        return False
    values = np.array(lines)
    centres, sides, rest = values[:, None, :2], values[:, None, 2:4], values[:, 4:]
    flagged = rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all()
    if flagged and (rest.shape[1] % 2 or (rest[:, 2::3] == 2).any()):
        return True  # no polygon has an odd count, or a corner so far outside the image
    if rest.shape[1] % 2:
        return False

    def in_box(points: np.ndarray) -> np.ndarray:
        return (2 * np.abs(points - centres) <= _KEYPOINT_MARGIN * sides).all(2)

    points = rest.reshape(len(values), -1, 3 if flagged else 2)[:, :, :2]
    inside = in_box(points) | (points == 0).all(2)
    # A polygon's second corner would lie among the others. A box's size, taken for a point, need not.
    return bool(inside.mean() >= _LEAST_INSIDE and (flagged or in_box(sides).mean() < 0.5))
