"""The class of each region of a mask: from its value, or from its folder."""

import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from contreg_d2.data.findings import Findings, Malformed
from contreg_d2.data.formats import parsing
from contreg_d2.data.formats.masks.pairing import class_folder
from contreg_d2.data.formats.masks.pixels import COLOURED, LARGEST_INDEX, WHITE, snapped
from contreg_d2.data.formats.names import says_good, stem
from contreg_d2.data.formats.shapes import Region
from contreg_d2.data.formats.tree import Tree

_ONE_CLASS = "defect"
_NAME_FILES = ("labelmap.txt", "class_names.txt", "classes.txt")
_KEY = "DATASETS.MASK_CLASSES (--mask-classes)"
_COLOURED_LINE = re.compile(r"(.+): *(\d{1,3}), *(\d{1,3}), *(\d{1,3}) *(?::.*)?")
_VALUE_ZERO = re.compile(r"[\W_]*(background|bg|unlabell?ed|void|ignore|none)[\W_]*", re.IGNORECASE)
_LEAST_SOLID = 4  # pixels in a piece; a value that has only smaller ones is no evidence of a class

_Unsure = list[tuple[str, str]]  # files and causes, which are no problem if folders give the classes


@dataclass
class MaskFile:
    """A mask's regions by their value. `soft`, `indices` and `peak` are those of its `Mask`."""

    path: str
    image: str
    size: tuple[int, int]
    regions: dict[int, list[Region]]
    soft: bool
    indices: dict[int, int]
    peak: int

    @cached_property
    def solid(self) -> set[int]:
        """The values that are exact, and mark more than specks."""
        return {
            value
            for value, regions in self.regions.items()
            if not self.soft and any(each.area >= _LEAST_SOLID * each.pieces for each in regions)
        }


def _folder_classes(masks: list[MaskFile]) -> dict[str, str]:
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
    unsure: _Unsure = []
    stated = _stated_names(masks, tree, findings, unsure)
    meaning = _meanings(masks, stated, choice, findings, unsure)
    folders = _folder_classes(masks)
    if choice == "auto":
        # A stray pixel must not decide where all classes come from.
        telling = {(m.path, value) for m in masks for value in (m.regions if m.soft else m.solid)}
        pairs = {(folders.get(mark[0]), meaning[mark]) for mark in telling & meaning.keys() or meaning}
        values, places = {value for _, value in pairs}, {place for place, _ in pairs}
        by_folder = len(values) == 1 or (len(pairs) == len(places) and None not in places)
        if by_folder and len(places) > 1 and _numbered(places):
            findings.note(f"the masks' folders differ only in numbers, so they are one class; see {_KEY}")
            choice = "one"
        else:
            named = values <= stated.keys() and (len(values) > 1 or len(places) == 1)
            choice = "folder" if by_folder and not named else "value"
    chosen = tree.options.mask_classes in ("folder", "one")
    if not chosen and (choice != "folder" or len(set(folders.values())) < 2):
        for file, cause in unsure:
            findings.problem(file, f"{cause}. If values are no classes, set {_KEY} to folder or one")
        if any(mask.soft and WHITE in mask.regions for mask in masks):
            findings.note("in masks with soft edges, every grey level is taken for the same class")
    if choice == "value":
        indices = _indices(masks)
        labels = {
            value: stated.get(value) or _spelled(indices.get(value, value)) for value in meaning.values()
        }
        if not labels.keys() <= stated.keys():
            findings.note(
                f"classes are named by their masks' values; name them in classes.txt, or set {_KEY}"
            )
        return {mark: labels[value] for mark, value in meaning.items()}, False
    folders = folders if choice == "folder" else {}
    return {mark: folders.get(mark[0], _ONE_CLASS) for mark in meaning}, bool(folders)


def _meanings(
    masks: list[MaskFile], stated: dict[int, str], choice: str, findings: Findings, unsure: _Unsure
) -> dict[tuple[str, int], int]:
    """For each mask's path and value that marks a defect, the value that stands for its class."""
    void = _void(masks, stated, choice, findings, unsure)
    solid = {value for mask in masks for value in mask.solid} - void
    true = {1: WHITE} if solid == {1, WHITE} and len(set(stated.values())) < 2 else {}  # two ways to write it
    solid = {true.get(value, value) for value in solid}
    # What a soft value may have been: any class that a sharp mask shows, or that the list names.
    origins: dict[int, dict[str | int, int]] = defaultdict(dict)
    for value in sorted({*solid, *stated}, key=solid.__contains__):
        origins[snapped(value)][stated.get(value, value)] = value
    shown = solid or {value for mask in masks if mask.soft for value in mask.regions}
    any_bright = any(mask.peak > LARGEST_INDEX for mask in masks)
    meaning = {}
    for mask in masks:
        for value in mask.regions.keys() - (set() if mask.soft else void):
            if not mask.soft:
                stray = len(shown) == 1 and value not in stated
                meaning[mask.path, value] = min(shown) if stray else true.get(value, value)
                continue
            meaning[mask.path, value] = min(origins[value].values(), default=value)
            if len(origins[value]) > 1 or (mask.peak <= LARGEST_INDEX and not any_bright):
                cause = (
                    "its edges are soft, from interpolation, blurring or JPEG, so its classes cannot be told "
                    "apart; save it as PNG, and resize it only by nearest neighbour"
                )
                if mask.peak <= LARGEST_INDEX:
                    cause += ". If its numbers are exact, `--mask-classes value` says so"
                unsure.append((mask.path, cause))
    return meaning


def _void(
    masks: list[MaskFile], stated: dict[int, str], choice: str, findings: Findings, unsure: _Unsure
) -> set[int]:
    """The value that stands for 255, if that marks pixels that nobody judged, as it does in Pascal VOC."""
    indices = _indices(masks)
    whites = {v for mask in masks for v in mask.solid if indices.get(v, v) == WHITE and v not in stated}
    white = [mask for mask in masks if whites & mask.solid]
    mixed = [mask for mask in white if any(indices.get(v, v) <= LARGEST_INDEX for v in mask.solid)]
    if mixed and (2 * len(mixed) > len(white) or stated or choice == "value"):
        findings.note("in masks of class numbers, 255 marks pixels that nobody judged, and is no class")
        return whites
    cause = (
        "has a small class number beside 255, which most masks have alone; erase it if it is a slip, or "
        "name the classes in classes.txt if 255 marks pixels that nobody judged"
    )
    unsure += [(mask.path, cause) for mask in mixed]
    return set()


def _indices(masks: list[MaskFile]) -> dict[int, int]:
    """The palette index of each value that has the same one in all files."""
    seen = defaultdict(set)
    for mask in masks:
        for value in mask.regions:
            seen[value].add(mask.indices.get(value, 0))
    indices = {value: min(each) for value, each in seen.items() if len(each) == 1 and min(each)}
    return indices if len(set(indices.values())) == len(indices) else {}


def _stated_names(masks: list[MaskFile], tree: Tree, findings: Findings, unsure: _Unsure) -> dict[int, str]:
    """Class names by value, from a list with a line of `name` or of CVAT's `name:r,g,b::` for each."""
    files = [file for name in _NAME_FILES for file in tree.files if posixpath.basename(file).lower() == name]
    indices = _indices(masks)
    numbers = {indices.get(value, value) for mask in masks for value in mask.solid} - {WHITE}
    highest = max((number for number in numbers if number < COLOURED), default=0)
    lists = {}
    for file in (file for file in files if stem(file).lower() == stem(files[0]).lower()):
        with findings.reading(file):
            names, colours = _read_list(file, tree)
            first = 0 if names and (_VALUE_ZERO.fullmatch(names[0]) or says_good(names[0])) else 1
            if names[1:] and names[0] == "__ignore__" and _VALUE_ZERO.fullmatch(names[1]):
                first = -1  # as LabelMe counts
            # Counting from 1 is sure only if the masks reach the last line, and from 0 if they end there.
            last = len(names) + first - 1
            if not colours and highest and (highest < last if first == 1 else highest == last + 1):
                cause = (
                    f"does not show whether {names[max(0, -first)]!r} is value 0 or 1 of the masks; make "
                    "the first line `background`, for 0, and give each higher value a line"
                )
                unsure.append((file, cause))
            by_number = {number: name for number, name in enumerate(names, first) if number > 0}
            lists[file] = (
                by_number | {v: by_number[n] for v, n in indices.items() if n in by_number} | colours
            )
            if lists[file] != next(iter(lists.values())):
                unsure.append((file, f"names the values otherwise than {next(iter(lists))}; keep one list"))
    by_value = next(iter(lists.values()), {})
    if len(set(by_value.values())) == 1:
        by_value.setdefault(WHITE, next(iter(by_value.values())))
    return by_value


def _read_list(file: str, tree: Tree) -> tuple[list[str], dict[int, str]]:
    """The names in order, and by their colour if they have one other than black."""
    lines = [(number, line) for number, line in tree.read_lines(file) if line[0] != "#"]
    matches = [_COLOURED_LINE.fullmatch(line) for _, line in lines]
    names, colours = [], {}
    for (number, line), match in zip(lines, matches, strict=True):
        if not match and ("::" in line or any(matches)):
            raise Malformed("a line must be like `scratch:255,0,0::`, a name and its colour", number)
        names.append(parsing.class_name(match[1] if match else line, "a line"))
        if match:
            red, green, blue = map(int, match.groups()[1:])
            colours[red if red == green == blue else COLOURED | red << 16 | green << 8 | blue] = names[-1]
    colours.pop(0, None)
    return names, colours


def _numbered(folders: set[str | None]) -> bool:
    """kos01 and kos02 are parts or days, but Class1 and Class2 are classes."""
    rest = {re.sub(r"[\d\W_]+", "", name or "").lower() for name in folders}
    return len(rest) == 1 and not re.search("class|type|defect|categor", rest.pop())


def _spelled(value: int) -> str:
    return f"#{value - COLOURED:06x}" if value >= COLOURED else str(value)
