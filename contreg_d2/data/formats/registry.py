"""What a label format is, the table of those that are known, and which of them a folder is read in."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePosixPath

from contreg_d2.data.findings import Findings
from contreg_d2.data.formats.labels import Entry, Labels, categories_by_name
from contreg_d2.data.formats.own_files import ACCEPT_KEY
from contreg_d2.data.formats.tree import Tree
from contreg_d2.errors import UserError
from contreg_d2.plugins import load_plugins

Recognise = Callable[[Tree], list[str]]
Read = Callable[[Tree, list[str], Findings], Labels]
_KEY = "DATASETS.FORMAT (--format)"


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


def read_labels(tree: Tree, format: str, findings: Findings) -> tuple[str, Labels]:
    """The name of the format that the folder turns out to have, and its labels.

    Args:
        format: a name from `format_names`, or "auto".
        findings: receives the readers' problems and notes.
    """
    names = format_names()
    if format not in ("auto", *names):
        raise UserError(f"{_KEY} must be one of auto, {', '.join(names)}, not {format!r}")
    found = {name: files for name in names if (files := FORMAT_REGISTRY[name].recognise(tree))}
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
        raise UserError(
            f"{tree.root} holds no labels. What this program wrote, such as {tree.own_outputs[0]}, is never "
            "read as labels."
        )
    kinds = Counter(PurePosixPath(file).suffix.lower() or "other" for file in tree.files)
    contents = ", ".join(f"{count:,} {suffix}" for suffix, count in kinds.most_common(6)) or "none"
    titles = ", ".join(FORMAT_REGISTRY[name].title for name in names)
    raise UserError(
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
