"""The splits that a folder states itself: in data.yaml, in lists, or in the names of files and folders."""

import posixpath
import re
from collections import defaultdict
from dataclasses import replace

from contreg_d2.data.findings import Findings, Malformed
from contreg_d2.data.formats import parsing
from contreg_d2.data.formats.labels import Entry, Labels
from contreg_d2.data.formats.names import folders, names_a_mask, split_named, split_of_folder, stem
from contreg_d2.data.formats.tree import Tree
from contreg_d2.data.records import SPLITS

_DEFECT_FREE = re.compile(r"good|ok|normal|negatives?|backgrounds?|defect.?free|no.?defects?")


def entries_with_splits(
    tree: Tree, labels: Labels, lists_every_image: bool, findings: Findings
) -> list[Entry]:
    """The entries, with the images that have no label file, each marked with the split that it is in.

    An image that the user put in two splits comes twice. `lists_every_image` says that the format has
    a way to name an image without boxes, so that one it does not name is no part of the data.
    """
    labels = replace(labels, entries=[e for e in labels.entries if e.boxes or not e.doubt])
    sources = labels.split_sources or _list_files(tree, {entry.source for entry in labels.entries})
    members = _members(tree, sources, {entry.image for entry in labels.entries}, findings)
    entries = labels.entries + _unlabelled(tree, labels.entries, members, lists_every_image, findings)
    if members:
        return [
            replace(entry, split=split) for entry in entries for split in members.get(entry.image, [None])
        ]
    if any(entry.split for entry in entries):
        return entries
    # `pcb_test` beside `pcb_train` is a split, but `salt_spray_test` alone is just a folder.
    for strict in (False, True):
        splits = [split_of_folder(e.image, strict) or split_of_folder(e.source, strict) for e in entries]
        if "train" in splits:
            break
    return [replace(entry, split=split) for entry, split in zip(entries, splits, strict=True)]


def _list_files(tree: Tree, label_files: set[str]) -> dict[str, list[str]]:
    sources = defaultdict(list)
    for file in tree.ending(".txt"):
        other_voc_task = folders(file)[-2:-1] == ["imagesets"] and folders(file)[-1] != "main"
        if file not in label_files and not other_voc_task and (split := split_named(stem(file), strict=True)):
            sources[split].append(file)
    return sources


def _members(
    tree: Tree, sources: dict[str, list[str]], labelled: set[str], findings: Findings
) -> dict[str, list[str | None]]:
    """The splits of each image that a list file or a folder in `sources` holds."""
    held: dict[str, set[str]] = {split: set() for split in (*SPLITS, "trainval")}
    for split, places in sources.items():
        for place in places:
            if place.lower().endswith(".txt"):
                is_union = split == "train" and "trainval" in stem(place).lower()
                held["trainval" if is_union else split] |= _read_list(place, split, tree, labelled, findings)
            else:
                held[split] |= {image for image in tree.images if image.startswith(posixpath.join(place, ""))}
    held["train"] = held["train"] or held["trainval"] - held["val"]
    members: dict[str, list[str | None]] = defaultdict(list)
    for split in SPLITS:
        for image in held[split]:
            members[image].append(split)
    return members


def _read_list(file: str, split: str, tree: Tree, labelled: set[str], findings: Findings) -> set[str]:
    images = set()
    with findings.reading(file):
        for number, line in parsing.read_lines(tree.root / file):
            with findings.reading(file, number):
                # Some lists follow each image with its label file or a flag.
                spellings = (line.strip('"'), line.split()[0])
                found = (tree.image_named(spelling, file, split, labelled) for spelling in spellings)
                if image := next(filter(None, found), None):
                    images.add(image)
                elif not line.startswith("#"):
                    raise Malformed(f"the image {line[:200]} is missing")
    return images


def _unlabelled(
    tree: Tree,
    entries: list[Entry],
    members: dict[str, list[str | None]],
    lists_every_image: bool,
    findings: Findings,
) -> list[Entry]:
    """Labelling tools write no file for an image without boxes. Masks and previews have none either."""
    labelled = {entry.image for entry in entries}
    labelled_stems = {posixpath.splitext(image)[0] for image in labelled}
    labelled_folders = {posixpath.dirname(image) for image in labelled}
    labelled_splits = {split for image in labelled for split in members.get(image, [])}
    kept, sources = [], {entry.source for entry in entries}
    for image in tree.images:
        if image in labelled or image in sources:
            continue
        if lists_every_image:
            findings.note("images left out because no annotation file lists them", image)
        elif posixpath.splitext(image)[0] in labelled_stems or names_a_mask(stem(image)):
            findings.note("images left out because they are named like masks", image)
        elif (
            posixpath.dirname(image) in labelled_folders
            or labelled_splits.intersection(members.get(image, []))
            or (
                any(map(_DEFECT_FREE.fullmatch, folders(image)))
                and not any(map(names_a_mask, folders(image)))
            )
        ):
            findings.note("images without a label file, kept as free of defects", image)
            kept.append(Entry(image, ""))
        else:
            findings.note("images left out because nothing in their folder has a label file", image)
    return kept
