"""Which images without boxes may count as free of defects, and which label files went unused.

A defect that is trained as good surface does the most harm, so an image in doubt is left out.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection
from copy import deepcopy
from dataclasses import replace

from contreg_d2.data.findings import Findings
from contreg_d2.data.formats import yolo
from contreg_d2.data.formats.labels import Entry, Labels
from contreg_d2.data.formats.names import (
    folded,
    folders,
    in_good_folder,
    names_a_mask,
    split_named,
    split_of_folder,
    stem,
)
from contreg_d2.data.formats.own_files import ACCEPT_KEY
from contreg_d2.data.formats.registry import FORMAT_REGISTRY
from contreg_d2.data.formats.tree import Tree

_LABEL_SUFFIXES = (".txt", ".xml", ".json", ".jsonl", ".csv")
_NOT_LABELS = re.compile(
    r"readme.*|licen[cs]e.*|notes|requirements|classes|class_names|labelmap|labels|names"
)
_MOST_WORDS = 12  # of a file's name, when another is looked for inside it


def entries_with_evidence(
    tree: Tree, labels: Labels, findings: Findings, keep: Collection[str] = (), apart: Collection[str] = ()
) -> list[Entry]:
    """The reader's entries and one for each unlabelled image, without the images that are in doubt.

    Args:
        keep: the images of a run's saved splits, which stay even so, because the run must go on as it began.
        apart: images that another input supplies, and that are used here only if they have a label.
    """
    for file in tree.own_outputs:
        findings.note("files skipped because this program wrote them", file)
    fate = "read as checked" if tree.options.accept_prelabels else f"skipped; once checked, set {ACCEPT_KEY}"
    for file in tree.prelabels:
        findings.note(f"model-labelled files {fate}", file)
    label_files = {entry.source for entry in labels.entries} | set(labels.other_files)
    labelled = {entry.image for entry in labels.entries}
    unused = _note_unused(tree, labels, label_files | labelled, findings)
    others = {file for files in labels.other_formats.values() for file in files}
    unlabelled = sorted(set(tree.images) - labelled - label_files - others - set(apart))
    doubts = _doubts_by_place(unlabelled, labels)
    if candidates := [image for image in unlabelled if image not in doubts]:
        doubts |= _doubts_by_unused_labels(candidates, unused, tree, labels)
    entries = []
    for entry in labels.entries + [Entry(image, "", doubt=doubts.get(image, "")) for image in unlabelled]:
        if entry.boxes or not entry.doubt:
            entries.append(entry)
        elif entry.image in keep and not labels.lists_every_image:
            findings.note(
                f"images of the run's saved splits kept without boxes, though {entry.doubt}", entry.image
            )
            entries.append(entry)
        else:
            findings.note(f"images left out because {entry.doubt}", entry.image)
    if any(entry.split for entry in entries):
        return [e if e.source else replace(e, split=split_of_folder(e.image, strict=True)) for e in entries]
    return entries


def evidence(entry: Entry) -> str:
    """Why an image that ends up without boxes counts as free of defects."""
    if entry.doubt:
        return "in the run's saved splits"
    if entry.boxes:
        return "its boxes have no area"
    if entry.source:
        return "its label marks nothing"
    return "its folder's name says so" if in_good_folder(entry.image) else "no label, among labelled images"


def _note_unused(tree: Tree, labels: Labels, used: set[str], findings: Findings) -> list[str]:
    """Name the files that look like labels and were not read. Returns those of no known format."""
    for name, files in labels.other_formats.items():
        for file in sorted(set(files) - used):
            findings.note(f"label files not read because their format is {name}; see DATASETS.FORMAT", file)
    known = used.union(*labels.other_formats.values(), *labels.split_sources.values())
    unused = []
    for file in tree.ending(*_LABEL_SUFFIXES):
        is_list = file.lower().endswith(".txt") and split_named(stem(file), strict=True)
        if file not in known and not is_list and not _NOT_LABELS.fullmatch(stem(file).lower()):
            findings.note("files that may be labels, but have no image or no known format", file)
            unused.append(file)
    return unused


def _doubts_by_place(images: list[str], labels: Labels) -> dict[str, str]:
    """Labelling tools write no file for an image without boxes. Masks and previews have none either."""
    labelled_stems = {posixpath.splitext(entry.image)[0] for entry in labels.entries}
    labelled_folders = {posixpath.dirname(entry.image) for entry in labels.entries}
    doubts = {}
    for image in images:
        among_labelled = posixpath.dirname(image) in labelled_folders
        named_good = in_good_folder(image) and not any(map(names_a_mask, folders(image)))
        if labels.lists_every_image and (among_labelled or not named_good):
            doubts[image] = "no annotation file lists them"
        elif posixpath.splitext(image)[0] in labelled_stems or names_a_mask(stem(image)):
            doubts[image] = "they are named like masks"
        elif not among_labelled and not named_good:
            doubts[image] = "nothing in their folder has a label file (good parts go in a folder called good)"
    return doubts


def _doubts_by_unused_labels(
    images: list[str], unused: list[str], tree: Tree, labels: Labels
) -> dict[str, str]:
    doubts: dict[str, str] = {}
    judged: set[str] = set()
    for name, files in labels.other_formats.items():
        # On a copy, because a reader may add images to the tree.
        entries = FORMAT_REGISTRY[name].read(deepcopy(tree), files, Findings()).entries
        doubts |= {e.image: f"their labels are in the format {name}" for e in entries if e.boxes or e.doubt}
        judged |= {entry.source for entry in entries}
    damaged = [file for files in labels.other_formats.values() for file in files if file not in judged]
    # A kind of file that labelled images have too, such as a camera's metadata, is no label.
    labelled_stems = {folded(stem(entry.image)) for entry in labels.entries}
    sidecars = {posixpath.splitext(file)[1] for file in unused if folded(stem(file)) in labelled_stems}
    suspects = damaged + [file for file in unused if posixpath.splitext(file)[1] not in sidecars]
    images = [image for image in images if not in_good_folder(image)]
    stems = {folded(stem(file)) for file in suspects}
    namesakes = [i for i in images if {folded(stem(i)), folded(posixpath.basename(i))} & stems]
    prelabelled = {folded(stem(file)) for file in tree.prelabels}
    awaiting = [image for image in images if folded(stem(image)) in prelabelled]
    orphans = [file for file in unused if yolo.holds_boxes(tree, file)]
    return (
        dict.fromkeys(namesakes, "a file of their name, which may be their label, was not read")
        | dict.fromkeys(_possible_owners(orphans, images), "a label file without an image may be theirs")
        | dict.fromkeys(awaiting, "only a model has labelled them")
        | doubts
    )


def _possible_owners(labels: list[str], images: list[str]) -> list[str]:
    """The images whose names hold a label's, or lie inside one. If a label has none, it could be any."""
    by_name, by_part = defaultdict(list), defaultdict(list)
    for image in images if labels else ():
        by_name[folded(stem(image))].append(image)
        for part in _parts(stem(image)):
            by_part[part].append(image)
    owners = []
    for label in labels:
        found = [image for part in _parts(stem(label)) for image in by_name.get(part, [])]
        found += by_part.get(folded(stem(label)), [])
        if not found:
            return images
        owners += found
    return owners


def _parts(name: str) -> set[str]:
    """3fa1-b0_x gives 3fa1, b0, x, 3fa1-b0, b0_x and itself."""
    name = folded(name)
    spans = [match.span() for match in re.finditer(r"[^\W_]+", name)][:_MOST_WORDS]
    return {name, *(name[start:end] for start, _ in spans for _, end in spans if start < end)}
