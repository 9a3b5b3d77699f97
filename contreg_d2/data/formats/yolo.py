"""YOLO: a text file for each image, with a line of `class x y width height` or of a polygon for each box.

The files around them name classes and splits: data.yaml, classes.txt, or Darknet's own.
"""

import posixpath
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from contreg_d2.data.findings import Findings, Malformed
from contreg_d2.data.formats import parsing
from contreg_d2.data.formats.names import SPLIT_WORDS, folded, folders, split_named, stem
from contreg_d2.data.formats.registry import Entry, Labels, register_format
from contreg_d2.data.formats.shapes import Box, around_centre, look_like_corners, polygon
from contreg_d2.data.formats.tree import Tree
from contreg_d2.data.records import Category
from contreg_d2.runtime.prelabels import CLASSES, MODEL_CLASSES

_LABEL_LINE = re.compile(rb"^[^\w\n]*\d[\d.e+]*([ \t,;]+[-+\d.eE]+){4}", re.MULTILINE)
# Past this, a coordinate is not a little over the edge but in pixels or per cent.
_LARGEST_COORDINATE = 2.0
_MOST_CLASSES = 1_000_000
_DOTA_LINE = re.compile(r"imagesource:|(-?[\d.]+\s+){8}[^\W\d]\S*(\s+\d)?$")

_Lines = list[tuple[int, list[float]]]  # each line's number and values
_KEYPOINT_MARGIN = 1.2  # keypoints may lie a little outside their box
_LEAST_INSIDE = 0.9


@dataclass
class _Project:
    """What a YOLO folder says of its classes, its splits and the meaning of long lines."""

    names_in: dict[str, dict[int, str]] = field(default_factory=dict)  # file -> class names by number
    split_sources: dict[str, list[str]] = field(default_factory=dict)
    has_keypoints: bool = False
    has_polygons: bool = False

    def names_for(self, label: str) -> dict[int, str] | None:
        """Class names by number for a label file: the nearest, since LabelImg writes a list a folder."""
        around = tuple(folders(label))
        places = (around[:depth] for depth in range(len(around), -1, -1))
        return next((self._names_below[place] for place in places if place in self._names_below), None)

    @cached_property
    def _names_below(self) -> dict[tuple[str, ...], dict[int, str]]:
        """For each folder, the list that lies least deep in it."""
        below: dict[tuple[str, ...], dict[int, str]] = {}
        for file in sorted(self.names_in, key=lambda file: file.count("/")):
            for depth in range(file.count("/") + 1):
                below.setdefault(tuple(folders(file)[:depth]), self.names_in[file])
        return below

    def categories(self) -> list[Category]:
        """One class for each name, under its first number."""
        ids: dict[str, int] = {}
        taken: set[int] = set()
        for names in self.names_in.values():
            for id, name in names.items():
                if name not in ids:
                    ids[name] = max(taken) + 1 if id in taken else id
                    taken.add(ids[name])
        return sorted((Category(id, name) for name, id in ids.items()), key=lambda category: category.id)


def recognise(tree: Tree) -> list[str]:
    """The text files that have a line of numbers, and an image or a place among other labels."""
    files = [file for file in _candidates(tree) if _LABEL_LINE.search(tree.glimpse(file))]
    # A table of numbers with no image is a label only among labels; elsewhere it may be a log.
    label_folders = {posixpath.dirname(file) for file in files if tree.has_image_for(file)}
    return [file for file in files if posixpath.dirname(file) in label_folders or "labels" in folders(file)]


@register_format("yolo", recognise, title="YOLO text")
def read(tree: Tree, recognised: list[str], findings: Findings) -> Labels:
    """A box for each line, under the names and splits of data.yaml or its like."""
    project = _read_project(tree, findings)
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
    records = _check_prelabels(project, lines, tree, findings)
    return Labels(entries, categories, project.split_sources, other_files=records)


def holds_boxes(tree: Tree, file: str) -> bool:
    """Whether a file starts like YOLO labels, with a class and shares of an image's size."""
    start = rb"\W*\d+(\.0*)?([ \t]+(0|1|[01]?\.\d+)(e-?\d+)?(?![\d.])){4}"
    return file.lower().endswith(".txt") and bool(re.match(start, tree.glimpse(file)))


def _candidates(tree: Tree) -> list[str]:
    def has_another_use(file: str) -> bool:
        is_readme = posixpath.basename(file).lower().startswith("readme")
        return is_readme or _is_names_file(file) or split_named(stem(file), strict=True) is not None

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


def _boxes(file: str, lines: _Lines, project: _Project, findings: Findings) -> list[Box]:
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


def _is_names_file(file: str) -> bool:
    """Whether a file is called like a list of class names."""
    name = posixpath.basename(file).lower()
    return name.endswith((".names", ".labels")) or name in ("classes.txt", "labels.txt", "names.txt")


def _read_project(tree: Tree, findings: Findings) -> _Project:
    """Read data.yaml or, without one, the class lists and Darknet's .data file."""
    project = _Project()
    for file in _yaml_files(tree, findings):
        with findings.reading(file):
            project.names_in[file] = {}
            _read_yaml(file, tree, project, findings)
    if project.names_in:
        return project
    for file in filter(_is_names_file, tree.files):
        with findings.reading(file):
            lines = tree.read_lines(file)
            if lines and lines[-1][0] - lines[0][0] >= len(lines):
                findings.note("class lists whose blank lines were skipped; check the names", file)
            if lines:
                project.names_in[file] = {
                    id: parsing.class_name(line, "a line") for id, (_, line) in enumerate(lines)
                }
    for file in tree.showing(".data", rb"(?m)^[^\w\n]*(train|names) *="):
        with findings.reading(file):
            pairs = (line.partition("=") for _, line in tree.read_lines(file))
            content = {key.strip(): value.strip() for key, _, value in pairs}
            _add_splits(content, file, tree, project, findings)
    return project


def _check_prelabels(project: _Project, labels: Collection[str], tree: Tree, findings: Findings) -> list[str]:
    """Report pre-labels whose numbers have changed their meaning. Returns the model's lists of classes."""
    records = [file for file in tree.ending(MODEL_CLASSES) if posixpath.basename(file) == MODEL_CLASSES]
    labelled = set(map(posixpath.dirname, labels))

    def names_in(file: str, encoding: str) -> list[str]:
        return [
            parsing.class_name(line, "a line") for _, line in parsing.read_lines(tree.root / file, encoding)
        ]

    for file in (file for file in records if posixpath.dirname(file) in labelled):
        beside = posixpath.join(posixpath.dirname(file), CLASSES)
        with findings.reading(file):
            written = dict(enumerate(names_in(file, "utf-8")))
            lists = {"the data set's list of classes": project.names_for(file) or written}
            if (tree.root / beside).is_file():  # data.yaml may outrank it, but LabelImg numbers by it
                lists = {beside: dict(enumerate(names_in(beside, tree.options.encoding)))} | lists
            for source, names in lists.items():
                if changed := [id for id, name in written.items() if names.get(id) != name]:
                    raise Malformed(
                        f"the model's class {changed[0]} is {written[changed[0]]!r}, but not so in {source}. "
                        "LabelImg renumbers each file that it saves, and no others. Make all labels in this "
                        "folder agree with one list, and then delete this file"
                    )
    return records


def _yaml_files(tree: Tree, findings: Findings) -> list[str]:
    """In each folder, the YAML file that describes the data."""
    chosen: dict[str, str] = {}
    for file in sorted(tree.ending(".yaml", ".yml"), key=lambda file: stem(file) != "data"):
        if stem(file) == "data" or re.search(rb"(?m)^[^\w\n]*names\W? *:", tree.glimpse(file)):
            first = chosen.setdefault(posixpath.dirname(file), file)
            if first != file:
                findings.note(f"YAML files ignored in favour of {first}", file)
    return list(chosen.values())


def _read_yaml(file: str, tree: Tree, project: _Project, findings: Findings) -> None:
    content = parsing.mapping(parsing.read_yaml(tree.root / file, tree.options.encoding) or {}, "the file")
    names = content.get("names")
    if names is None:
        del project.names_in[file]
    elif isinstance(names, dict) and all(re.fullmatch("[0-9]{1,6}", key) for key in names):
        project.names_in[file] = {int(key): parsing.class_name(names[key], f"name {key}") for key in names}
    elif isinstance(names, list):
        project.names_in[file] = {id: parsing.class_name(name, f"name {id}") for id, name in enumerate(names)}
    else:
        raise Malformed("`names` must be a list, or map class numbers to names")
    project.has_keypoints |= "kpt_shape" in content
    project.has_polygons |= content.get("task") in ("segment", "obb")
    _add_splits(content, file, tree, project, findings)


def _add_splits(
    content: dict[str, Any], file: str, tree: Tree, project: _Project, findings: Findings
) -> None:
    places = {folded(name): name for name in tree.ending(".txt")}
    for folder in {posixpath.dirname(image) for image in tree.images}:
        while folded(folder) not in places:
            places[folded(folder)] = folder
            folder = posixpath.dirname(folder)
    for key, value in content.items():
        if (split := SPLIT_WORDS.get(key.lower())) is None:
            continue
        for stated in value if isinstance(value, list) else [value]:
            if not isinstance(stated, str):
                raise parsing.wrong(f"`{key}`", "a path or a list of paths", stated)
            if stated in ("", "null", "~"):
                continue
            if (place := _locate(stated, file, places)) is not None:
                project.split_sources.setdefault(split, []).append(place)
            else:  # Roboflow names a test folder whether or not it wrote one.
                findings.note(f"paths in {file} that lead to no images", f"{key}: {stated}")


def _locate(stated: str, file: str, places: dict[str, str]) -> str | None:
    """Paths are often written for another working folder or machine: the longest tail that exists counts."""
    parts = posixpath.normpath(stated.replace("\\", "/")).strip("/").split("/")
    bases = dict.fromkeys([posixpath.dirname(file), ""])
    for start in range(len(parts)):
        # Cutting ../test/images down to images would take every split's images for the test set.
        if start and parts[start - 1].lower() in SPLIT_WORDS:
            break
        for base in bases:
            path = folded(posixpath.normpath(posixpath.join(base, *parts[start:])))
            if (place := places.get("" if path == "." else path)) is not None:
                return place
    below = [place for path, place in places.items() if path.endswith("/" + folded("/".join(parts)))]
    return below[0] if len(below) == 1 else None
