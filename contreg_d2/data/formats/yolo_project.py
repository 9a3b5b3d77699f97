"""The files around YOLO labels that name classes and splits: data.yaml, classes.txt, Darknet's own."""

import posixpath
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from contreg_d2.data.findings import Findings, Malformed
from contreg_d2.data.formats import parsing
from contreg_d2.data.formats.names import SPLIT_WORDS, folded, folders, stem
from contreg_d2.data.formats.tree import Tree
from contreg_d2.data.records import Category
from contreg_d2.runtime.prelabels import CLASSES, MODEL_CLASSES


@dataclass
class Project:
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


def is_names_file(file: str) -> bool:
    """Whether a file is called like a list of class names."""
    name = posixpath.basename(file).lower()
    return name.endswith((".names", ".labels")) or name in ("classes.txt", "labels.txt", "names.txt")


def read_project(tree: Tree, findings: Findings) -> Project:
    """Read data.yaml or, without one, the class lists and Darknet's .data file."""
    project = Project()
    for file in _yaml_files(tree, findings):
        with findings.reading(file):
            project.names_in[file] = {}
            _read_yaml(file, tree, project, findings)
    if project.names_in:
        return project
    for file in filter(is_names_file, tree.files):
        with findings.reading(file):
            lines = tree.read_lines(file)
            if lines and lines[-1][0] - lines[0][0] >= len(lines):
                findings.note("class lists whose blank lines were skipped; check the names", file)
            if lines:
                project.names_in[file] = {
                    id: parsing.class_name(line, "a line") for id, (_, line) in enumerate(lines)
                }
    for file in tree.ending(".data"):
        if re.search(rb"(?m)^[^\w\n]*(train|names) *=", parsing.glimpse(tree.root / file)):
            with findings.reading(file):
                pairs = (line.partition("=") for _, line in tree.read_lines(file))
                _add_splits(
                    {key.strip(): value.strip() for key, _, value in pairs}, file, tree, project, findings
                )
    return project


def check_prelabels(project: Project, labels: Collection[str], tree: Tree, findings: Findings) -> list[str]:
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
        if stem(file) == "data" or re.search(rb"(?m)^[^\w\n]*names\W? *:", parsing.glimpse(tree.root / file)):
            first = chosen.setdefault(posixpath.dirname(file), file)
            if first != file:
                findings.note(f"YAML files ignored in favour of {first}", file)
    return list(chosen.values())


def _read_yaml(file: str, tree: Tree, project: Project, findings: Findings) -> None:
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


def _add_splits(content: dict[str, Any], file: str, tree: Tree, project: Project, findings: Findings) -> None:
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
