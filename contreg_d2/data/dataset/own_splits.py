"""The splits that a folder states itself: in data.yaml, in lists, or in the names of files and folders."""

import posixpath
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from contreg_d2.data.dataset.evidence import entries_with_evidence
from contreg_d2.data.findings import Findings, Malformed
from contreg_d2.data.formats.names import folders, in_good_folder, split_named, split_of_folder, stem
from contreg_d2.data.formats.registry import Entry, Labels
from contreg_d2.data.formats.tree import Tree
from contreg_d2.data.records import SPLITS

_HELD_OUT = {"val", "test"}


def entries_with_splits(
    tree: Tree,
    labels: Labels,
    lists_every_image: bool,
    findings: Findings,
    keep: Collection[str] = (),
    apart: Collection[str] = (),
) -> list[Entry]:
    """The entries, with the good images that have no label file, each marked with the split that it is in.

    An image that the user put in two splits comes twice.

    Args:
        lists_every_image: as in `Labels`.
        keep, apart: as for `entries_with_evidence`. An image of val or test is never set apart.
    """
    sources = labels.split_sources or _list_files(tree, {entry.source for entry in labels.entries})
    members = _members(tree, sources, {entry.image for entry in labels.entries}, findings)
    apart = {
        image
        for image in apart
        if image not in keep
        and _HELD_OUT.isdisjoint(members.get(image, [split_of_folder(image, strict=True)]))
    }
    labels = replace(labels, lists_every_image=lists_every_image)
    entries = entries_with_evidence(tree, labels, members, findings, keep, apart)
    if members:
        _add_forgotten_folders(members, entries, findings)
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
        for number, line in tree.read_lines(file):
            with findings.reading(file, number):
                # Some lists follow each image with its label file or a flag.
                spellings = (line.strip('"'), line.split()[0])
                found = (tree.image_named(spelling, file, split, labelled) for spelling in spellings)
                if image := next(filter(None, found), None):
                    images.add(image)
                elif not line.startswith("#"):
                    raise Malformed(f"the image {line[:200]} is missing")
    return images


def _add_forgotten_folders(
    members: dict[str, list[str | None]], entries: list[Entry], findings: Findings
) -> None:
    """Where data.yaml says `valid` and the folder is `val`, that folder is the split."""
    filled = {split for splits in members.values() for split in splits}
    for entry in entries:
        split = split_of_folder(entry.image, strict=True)
        if (
            split
            and entry.image not in members
            and (split not in filled or (in_good_folder(entry.image) and not entry.source))
        ):
            findings.note(f"images that no list or path names, put in {split} by their folder", entry.image)
            members[entry.image] = [split]
