"""Which images without boxes may count as free of defects.

A defect that is trained as good surface does the most harm, so an image in doubt is left out.
"""

import posixpath
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from contreg_d2.data.dataset.unused import doubts_by_other_formats, doubts_by_unused_files, note_unused
from contreg_d2.data.findings import Findings
from contreg_d2.data.formats.labels import Entry, Labels
from contreg_d2.data.formats.names import (
    folded,
    folders,
    in_good_folder,
    names_a_mask,
    says_not_good,
    split_of_folder,
    stem,
)
from contreg_d2.data.formats.tree import Tree


def entries_with_evidence(
    tree: Tree,
    labels: Labels,
    members: Mapping[str, Sequence[str | None]],
    findings: Findings,
    keep: Collection[str] = (),
    apart: Collection[str] = (),
) -> list[Entry]:
    """The reader's entries and one for each unlabelled image, without the images that are in doubt.

    Args:
        members: the splits of each image that the folder's lists or data.yaml name.
        keep: the images of a run's saved splits, which stay even so, because the run must go on as it began.
        apart: images that another input supplies, and that are used here only if they have a label.
    """
    used = {file for entry in labels.entries for file in (entry.source, entry.image)}.union(
        labels.other_files
    )
    unused = note_unused(tree, labels, used, findings)
    unlabelled = sorted(set(tree.images).difference(used, apart, *labels.other_formats.values()))
    doubts = _doubts_by_split(unlabelled, labels, members) | _doubts_by_place(unlabelled, labels)
    if candidates := [image for image in unlabelled if image not in doubts]:
        by_format, damaged = doubts_by_other_formats(tree, labels)
        candidates = [image for image in candidates if not in_good_folder(image)]
        doubts |= doubts_by_unused_files(candidates, unused, damaged, tree, labels) | by_format
        if (count := sum(image not in doubts for image in candidates)) > len(labels.entries):
            findings.note(
                f"{count:,} images have no label file, more than have one; if their labelling is "
                "unfinished, move them out, or their defects are trained as good surface"
            )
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


def _doubts_by_split(
    images: list[str], labels: Labels, members: Mapping[str, Sequence[str | None]]
) -> dict[str, str]:
    """A benchmark lists its test images, and withholds their labels."""
    with_labels = {split for entry in labels.entries for split in members.get(entry.image, ())}
    return {
        image: "nothing in their split has a label file"
        for image in images
        if image in members and with_labels.isdisjoint(members[image]) and not in_good_folder(image)
    }


def _doubts_by_place(images: list[str], labels: Labels) -> dict[str, str]:
    """Labelling tools write no file for an image without boxes. Masks and previews have none either."""
    labelled_stems = {posixpath.splitext(entry.image)[0] for entry in labels.entries}
    labelled_folders = {posixpath.dirname(entry.image) for entry in labels.entries}
    classes = {folded(category.name) for category in labels.categories if not category.name.isdigit()}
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
        elif not named_good and any(name in classes or says_not_good(name) for name in folders(image)[-1:]):
            doubts[image] = "they have no label file, and their folder's name speaks against a good part"
    return doubts
