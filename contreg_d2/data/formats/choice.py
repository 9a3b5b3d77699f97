"""Which of the registered formats a folder is read in."""

from collections import Counter
from pathlib import PurePosixPath

from contreg_d2.data.findings import Findings
from contreg_d2.data.formats.labels import Labels
from contreg_d2.data.formats.own_files import ACCEPT_KEY
from contreg_d2.data.formats.registry import FORMAT_REGISTRY
from contreg_d2.data.formats.tree import Tree
from contreg_d2.errors import UserError
from contreg_d2.plugins import load_plugins

_KEY = "DATASETS.FORMAT (--format)"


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
