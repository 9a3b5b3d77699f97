"""The class of each region of a mask: from its value, or from its folder."""

import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass

from contreg_d2.data.findings import Findings, Malformed
from contreg_d2.data.formats import parsing
from contreg_d2.data.formats.masks.pairing import class_folder
from contreg_d2.data.formats.masks.pixels import COLOURED, LARGEST_INDEX, WHITE, snapped
from contreg_d2.data.formats.regions import Region
from contreg_d2.data.formats.tree import Tree

_ONE_CLASS = "defect"
_NAME_FILES = ("labelmap.txt", "class_names.txt", "classes.txt")
_KEY = "DATASETS.MASK_CLASSES (--mask-classes)"
_COLOURED_LINE = re.compile(r"(.+): *(\d{1,3}), *(\d{1,3}), *(\d{1,3}) *(?::.*)?")
_BACKGROUND = re.compile(r"_?background_?|bg", re.IGNORECASE)


@dataclass
class MaskFile:
    """A mask's regions by their value. `soft` and `indices` are those of its `Mask`."""

    path: str
    image: str
    size: tuple[int, int]
    regions: dict[int, list[Region]]
    soft: bool
    indices: dict[int, int]


def folder_classes(masks: list[MaskFile]) -> dict[str, str]:
    """The class that each mask's folder, or else its image's, names. Empty if folders name no classes."""
    names = {
        mask.path: name
        for mask in masks
        if (name := class_folder(mask.path, mask.image) or class_folder(mask.image, mask.image))
    }
    return {path: parsing.class_name(name, "a folder's name") for path, name in names.items() if name.strip()}


def name_classes(
    masks: list[MaskFile], tree: Tree, findings: Findings
) -> tuple[dict[tuple[str, int], str], bool]:
    """The class of each mask's path and value, and whether folders named them. A void value has none."""
    choice = tree.options.mask_classes
    stated = _stated_names(masks, tree, findings)
    meaning = _meanings(masks, stated, findings)
    marks = [(mask.path, value) for mask in masks for value in mask.regions if value in meaning]
    folders = folder_classes(masks)
    if choice == "auto":
        pairs = {(folders.get(path), meaning[value]) for path, value in marks}
        values, places = {value for _, value in pairs}, {place for place, _ in pairs}
        by_folder = len(values) == 1 or (len(pairs) == len(places) and None not in places)
        if by_folder and len(places) > 1 and _numbered(places):
            findings.note(f"the masks' folders differ only in numbers, so they are one class; see {_KEY}")
            choice = "one"
        else:
            named = values <= stated.keys() and (len(values) > 1 or len(places) == 1)
            choice = "folder" if by_folder and not named else "value"
    if choice == "value":
        indices = _indices(masks)
        labels = {
            value: stated.get(value) or _spelled(indices.get(value, value)) for value in meaning.values()
        }
        if not labels.keys() <= stated.keys():
            findings.note(
                f"classes are named by their masks' values; name them in classes.txt, or set {_KEY}"
            )
        return {(path, value): labels[meaning[value]] for path, value in marks}, False
    folders = folders if choice == "folder" else {}
    return {(path, value): folders.get(path, _ONE_CLASS) for path, value in marks}, bool(folders)


def _meanings(masks: list[MaskFile], stated: dict[int, str], findings: Findings) -> dict[int, int]:
    """For each value that marks a defect, the value that stands for its class."""
    values = {value for mask in masks for value in mask.regions}
    if any(mask.soft for mask in masks):
        return {value: snapped(value) for value in values}
    indices = _indices(masks)
    for mask in masks:
        numbers = {indices.get(value, value): value for value in mask.regions}
        if WHITE in numbers and min(numbers) <= LARGEST_INDEX and numbers[WHITE] not in stated:
            findings.note("in masks of class numbers, 255 marks pixels that nobody judged, and is no class")
            return {value: value for value in values - {numbers[WHITE]}}
    if values == {1, WHITE} and WHITE not in stated:  # two ways to write "true"
        return dict.fromkeys(values, 1)
    return {value: value for value in values}


def _indices(masks: list[MaskFile]) -> dict[int, int]:
    """The palette index of each value that has the same one in all files."""
    seen = defaultdict(set)
    for mask in masks:
        for value in mask.regions:
            seen[value].add(mask.indices.get(value, 0))
    indices = {value: min(each) for value, each in seen.items() if len(each) == 1 and min(each)}
    return indices if len(set(indices.values())) == len(indices) else {}


def _stated_names(masks: list[MaskFile], tree: Tree, findings: Findings) -> dict[int, str]:
    """Class names by value, from a list with a line of `name` or of CVAT's `name:r,g,b::` for each."""
    files = [file for name in _NAME_FILES for file in tree.files if posixpath.basename(file).lower() == name]
    by_value: dict[int, str] = {}
    for file in files[:1]:
        with findings.reading(file):
            numbered = [(number, line) for number, line in tree.read_lines(file) if line[0] != "#"]
            lines = [line for _, line in numbered]
            coloured = list(map(_COLOURED_LINE.fullmatch, lines))
            for (number, line), match in zip(numbered, coloured, strict=True):
                if not match and ("::" in line or any(coloured)):
                    raise Malformed("a line must be like `scratch:255,0,0::`, a name and its colour", number)
            names = [match[1] if match else line for line, match in zip(lines, coloured, strict=True)]
            first = 0 if names and _BACKGROUND.fullmatch(names[0]) else 1
            by_number = {
                number: parsing.class_name(name, "a line") for number, name in enumerate(names, first)
            }
            by_value = by_number | {v: by_number[n] for v, n in _indices(masks).items() if n in by_number}
            for match in filter(None, coloured):
                red, green, blue = map(int, match.groups()[1:])
                value = red if red == green == blue else COLOURED | red << 16 | green << 8 | blue
                by_value[value] = parsing.class_name(match[1], "a line")
    by_value.pop(0, None)
    if len(set(by_value.values())) == 1:
        by_value.setdefault(WHITE, next(iter(by_value.values())))
    return by_value


def _numbered(folders: set[str | None]) -> bool:
    """kos01 and kos02 are parts or days, but Class1 and Class2 are classes."""
    rest = {re.sub(r"[\d\W_]+", "", name or "").lower() for name in folders}
    return len(rest) == 1 and not re.search("class|type|defect|categor", rest.pop())


def _spelled(value: int) -> str:
    return f"#{value - COLOURED:06x}" if value >= COLOURED else str(value)
