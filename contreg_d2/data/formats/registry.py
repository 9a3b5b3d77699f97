"""What a label format returns, the table of those that are known, and which of them a folder is read in."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import PurePosixPath

import numpy as np

from contreg_d2.data.findings import Findings
from contreg_d2.data.formats.names import natural, says_good
from contreg_d2.data.formats.shapes import Box
from contreg_d2.data.formats.tree import ACCEPT_KEY, Tree
from contreg_d2.data.records import Category
from contreg_d2.errors import UserError
from contreg_d2.plugins import load_plugins

NO_AREA = "none of their labels outlines an area"
_KEY = "DATASETS.FORMAT (--format)"


class NoLabels(UserError):
    """A folder holds no file that a reader takes for its own."""


@dataclass
class Entry:
    """One image and its boxes. Paths are POSIX and relative to the data set's folder.

    Attributes:
        image: as `Tree.image_for` or `Tree.image_named` gives it.
        source: the label file; empty if the image has none.
        boxes: its defects. With none, the image counts as free of defects.
        stated_size: the width and height that the label states, to be checked against the image.
        normalised: whether coordinates are shares of the width and height.
        id: the user's id for the image.
        split: "train", "val" or "test", if the label says.
        doubt: why having no boxes would not show the image to be good, such as "their task was skipped".
            If it has none, it is left out with this reason.
        incomplete: whether `boxes` lacks a defect, so that `doubt` holds even if there are some.
        called_good: whether a person gave the whole image a tag such as `OK`.
    """

    image: str
    source: str
    boxes: list[Box] = field(default_factory=list)
    stated_size: tuple[int, int] | None = None
    normalised: bool = False
    id: int | str | None = None
    split: str | None = None
    doubt: str = ""
    incomplete: bool = False
    called_good: bool = False

    def add_tags(self, tags: Iterable[object]) -> None:
        """Take in labels of the whole image. Any but `OK` or the like may mean a defect."""
        for tag in tags:
            if isinstance(tag, str) and says_good(tag):
                self.called_good = True
            else:
                self.doubt = NO_AREA

    def leave_out_unless_covered(self, marks: Iterable[tuple[float, float] | None]) -> None:
        """Never train a mark without a box as good surface. Each is x, y, or None for an unread shape."""
        boxes = np.sort(np.reshape([box.corners for box in self.boxes], (-1, 2, 2)), 1)
        if not all(mark and ((boxes[:, 0] <= mark) & (boxes[:, 1] >= mark)).all(1).any() for mark in marks):
            self.doubt = "they have a point outside every box, or a shape of unknown kind"
            self.incomplete = True


@dataclass
class Labels:
    """All that a reader found in a folder.

    Attributes:
        entries: one for each labelled image.
        categories: the classes. `categories_by_name` numbers them for a format that has no ids.
        split_sources: for each split, the folders and list files that hold its images.
        lists_every_image: whether the format names images without boxes too, so that an image which it
            does not name was never looked at.
        other_files: files that were read as labels but are no entry's `source`.
        other_formats: the files of other formats in the folder, by format. `read_labels` fills it in.
    """

    entries: list[Entry]
    categories: list[Category]
    split_sources: dict[str, list[str]] = field(default_factory=dict)
    lists_every_image: bool = False
    other_files: list[str] = field(default_factory=list)
    other_formats: dict[str, list[str]] = field(default_factory=dict)


def categories_by_name(entries: Iterable[Entry]) -> list[Category]:
    """Classes for a format that has only names: in natural order, numbered from 1."""
    names = sorted({box.name for entry in entries for box in entry.boxes}, key=natural)
    return [Category(index, name) for index, name in enumerate(names, 1)]


Recognise = Callable[[Tree], list[str]]
Read = Callable[[Tree, list[str], Findings], Labels]


@dataclass(frozen=True)
class LabelFormat:
    """A registered format. `register_format` describes the fields."""

    recognise: Recognise
    read: Read
    title: str
    priority: int


FORMAT_REGISTRY: dict[str, LabelFormat] = {}


def register_format(
    name: str, recognise: Recognise, *, title: str = "", priority: int = 0
) -> Callable[[Read], Read]:
    """Decorates a function `read(tree, files, findings)` that returns a folder's `Labels`.

    Args:
        name: the value of DATASETS.FORMAT and `--format` that chooses it.
        recognise: a quick function of a `Tree` that lists its files of this format. They become `files`.
            If no format recognises anything, `read` is still called, with none, to report damaged files.
        title: what messages call the format; by default its name.
        priority: of the formats that a folder holds, `auto` takes the highest. A tie is an error.
    """

    def register(read: Read) -> Read:
        if name in (*FORMAT_REGISTRY, "auto") or not re.fullmatch(r"[A-Za-z]\w*", name):
            raise ValueError(f"a format needs a name of letters and digits that is not taken, not {name!r}")
        FORMAT_REGISTRY[name] = LabelFormat(recognise, read, title or name, priority)
        return read

    return register


def format_names() -> list[str]:
    """The names of the known formats, those of installed plug-ins included, highest priority first."""
    load_plugins()
    return sorted(FORMAT_REGISTRY, key=lambda name: -FORMAT_REGISTRY[name].priority)


def recognised_files(tree: Tree) -> dict[str, list[str]]:
    """The files of each format that the folder holds, by its name."""
    return {name: files for name in format_names() if (files := FORMAT_REGISTRY[name].recognise(tree))}


def read_labels(tree: Tree, format: str, findings: Findings) -> tuple[str, Labels]:
    """The name of the format that the folder turns out to have, and its labels.

    Args:
        format: a name from `format_names`, or "auto".
        findings: receives the readers' problems and notes.
    """
    names = format_names()
    if format not in ("auto", *names):
        raise UserError(f"{_KEY} must be one of auto, {', '.join(names)}, not {format!r}")
    found = recognised_files(tree)
    highest = max((FORMAT_REGISTRY[name].priority for name in found), default=0)
    best = {name: files for name, files in found.items() if FORMAT_REGISTRY[name].priority == highest}
    if format == "auto" and len(best) > 1:
        raise UserError(f"{tree.root} holds labels in several formats: {_listed(best)}. Choose with {_KEY}.")
    for name in (best or names) if format == "auto" else [format]:
        # With nothing recognised, a reader may still own files that are empty or damaged.
        labels = FORMAT_REGISTRY[name].read(tree, found.get(name, []), findings)
        if name in found and not tree.images:
            raise UserError(
                f"{tree.root} holds labels, {_listed({name: found[name]})}, but no images at all. "
                "Export them too, or give a folder that holds both."
            )
        if labels.entries or name in found:
            labels.other_formats = {other: files for other, files in found.items() if other != name}
            return name, labels
        findings.raise_problems(tree.root)
    if found:
        raise UserError(f"{_KEY} is {format}, but {tree.root} holds {_listed(found)}")
    if tree.prelabels and not tree.options.accept_prelabels:
        raise UserError(
            f"{tree.root} holds only model-labelled files, such as {tree.prelabels[0]}, which are not taken "
            f"for the truth. Once a person has checked them, set {ACCEPT_KEY}."
        )
    if tree.own_outputs:
        raise NoLabels(
            f"{tree.root} holds no labels. What this program wrote, such as {tree.own_outputs[0]}, is never "
            "read as labels."
        )
    kinds = Counter(PurePosixPath(file).suffix.lower() or "other" for file in tree.files)
    contents = ", ".join(f"{count:,} {suffix}" for suffix, count in kinds.most_common(6)) or "none"
    titles = ", ".join(FORMAT_REGISTRY[name].title for name in names)
    raise NoLabels(
        f"{tree.root} holds no labels in a format that {_KEY} can name: {titles}. Files found: {contents}. "
        "Give the folder that holds both images and labels, exported in one of these formats."
    )


def _listed(found: dict[str, list[str]]) -> str:
    return " and ".join(
        f"{name} ({files[0]}{f' and {len(files) - 1:,} more' if files[1:] else ''})"
        for name, files in found.items()
    )


def read_each(
    read_file: Callable[[str, Tree, Findings], Entry],
    suffix: str,
    tree: Tree,
    recognised: list[str],
    findings: Findings,
) -> Labels:
    """The entries that `read_file` gives for recognised files, and others with `suffix` and an image."""
    # A file damaged beyond recognition must be reported, or its image would pass as free of defects.
    files = {*recognised, *filter(tree.has_image_for, tree.ending(suffix))}
    entries = []
    for file in sorted(files):
        with findings.reading(file):
            entries.append(read_file(file, tree, findings))
    return Labels(entries, categories_by_name(entries))
