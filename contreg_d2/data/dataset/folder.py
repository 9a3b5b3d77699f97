"""A folder, as a labelling tool saved it, to a checked and split `Dataset`."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path

from contreg_d2.data.dataset.bare import with_good_parts
from contreg_d2.data.dataset.checks import make_records, scan_images
from contreg_d2.data.dataset.evidence import entries_with_evidence, sift_good
from contreg_d2.data.dataset.groups import compile_pattern
from contreg_d2.data.dataset.sorting import (
    SORTED,
    SURFACE_CONFIG,
    good_by_folder,
    read_sorted,
    sift_sorted,
    with_bounded_good,
)
from contreg_d2.data.dataset.splits import Fold, listed_splits, split_records, with_own_splits
from contreg_d2.data.findings import Findings
from contreg_d2.data.formats import read_labels
from contreg_d2.data.formats.registry import Entry, NoLabels
from contreg_d2.data.formats.tree import Tree
from contreg_d2.data.options import ReadOptions
from contreg_d2.data.records import SPLITS, Category, Dataset, ImageRecord, with_unique_ids
from contreg_d2.errors import UserError
from contreg_d2.runtime.imaging.images import DEFAULT_MAX_PIXELS


def load_dataset(
    path: str | Path,
    *,
    format: str = "auto",
    group_pattern: str = "",
    max_pixels: int = DEFAULT_MAX_PIXELS,
    saved_splits: Mapping[str, list[str]] | None = None,
    options: ReadOptions | None = None,
    good: str | Path = "",
    fold: Fold | None = None,
    good_digest: str = "",
    needs_boxes: bool = True,
) -> Dataset:
    """Read, check and split the folder `path`. One `UserError` lists every file that cannot be used.

    Args:
        format: the name of a label format, or "auto".
        group_pattern: a regular expression. Images whose names give the same captures share a split.
        max_pixels: larger images are refused.
        saved_splits: `ImageRecord.name`s by split, which take the place of any other assignment.
        options: the readers' settings.
        good: a folder of defect-free parts, for `Dataset.good`.
        fold: a turn of cross-validation, which takes the place of the folder's own splits.
        good_digest: `Fingerprint.good` of the run that saved the splits.
        needs_boxes: False for the surface model alone, which also takes images that only folders sort.
    """
    root = Path(path).expanduser().absolute()
    if not root.is_dir():
        cause = "is a file" if root.exists() else "does not exist"
        raise UserError(f"{path} {cause}; give the folder that holds the images and their labels")
    compile_pattern(group_pattern)  # refused before the images are read
    findings = Findings()
    tree = Tree(root, options, max_pixels)
    saved = {name for names in (saved_splits or {}).values() for name in names}
    apart = tree.images_within(good) if good else []
    try:
        format, labels = read_labels(tree, format, findings)
    except NoLabels as error:
        if not tree.images or format != "auto":
            raise UserError(error) from None
        if needs_boxes:
            raise NoLabels(
                f"{error}\nA detector needs boxes or masks. To train on good images alone, or on folders "
                f"such as OK and NG, use the config {SURFACE_CONFIG}."
            ) from None
        findings = Findings()  # without the remarks of readers that found nothing
        format, labels = SORTED, read_sorted(tree, findings, apart, bool(good))
    listed = listed_splits(tree, labels, findings)
    if format == SORTED:
        entries = with_own_splits(labels.entries, listed, findings)
    else:
        entries = entries_with_evidence(tree, labels, listed, findings, saved, apart)
        entries = with_own_splits(entries, listed, findings)
        _settle_crowds(entries, tree.options.crowd_as_targets, findings)
    if not needs_boxes:
        entries = with_bounded_good(entries, saved, findings)
    scans = scan_images(root, sorted({entry.image for entry in entries}), max_pixels, findings, tree.embedded)
    stated = make_records(tree, entries, scans, labels.categories, findings)
    findings.raise_problems(root)
    if format == SORTED:
        evidence, doubted = sift_sorted(chain(*stated.values()), labels, tree, findings, saved)
    else:
        evidence, doubted = sift_good(chain(*stated.values()), entries, tree, findings, saved, group_pattern)
    for record in doubted:
        del scans[record.name]
    stated = {split: kept for split, own in stated.items() if (kept := [r for r in own if r.name in scans])}
    if not scans:
        raise UserError(
            "\n  ".join([f"{root}: the {format} labels name no images to use", *findings.notes()])
        )

    assigned, origin = split_records(
        stated,
        {name: scan.digest for name, scan in scans.items()},
        findings,
        root=root,
        spare_good={entry.image for entry in entries if good_by_folder(entry)},
        group_pattern=group_pattern,
        saved=saved_splits,
        fold=fold,
        needs_boxes=needs_boxes,
    )
    splits = {split: _in_final_order(assigned[split], findings) for split in SPLITS}
    free = {r.name: evidence[r.name] for r in chain(*splits.values()) if r.name in evidence}
    if format != SORTED:
        _note_gaps(splits, labels.categories, findings)
    notes = findings.notes()
    dataset = Dataset(
        root, format, labels.categories, splits, notes, origin, defect_free=free, doubted=doubted
    )
    return with_good_parts(dataset, good, group_pattern, max_pixels, fold, good_digest) if good else dataset


def _settle_crowds(entries: list[Entry], as_targets: bool, findings: Findings) -> None:
    """CVAT's COCO export marks every brush stroke as a crowd, which is seldom what its user means."""
    crowds = [entry.image for entry in entries for box in entry.boxes if box.crowd]
    if as_targets:
        for entry in entries:
            entry.boxes = [replace(box, crowd=False) for box in entry.boxes]
    elif crowds:
        findings.note(
            f"{len(crowds):,} of the {sum(len(entry.boxes) for entry in entries):,} boxes are marked "
            f"iscrowd, as in {crowds[0]}, and are neither learnt nor scored; DATASETS.CROWD_AS_TARGETS True "
            "(--crowd-as-targets) makes them targets"
        )


def _in_final_order(records: list[ImageRecord], findings: Findings) -> list[ImageRecord]:
    records = sorted(records, key=lambda record: record.name)
    unique = with_unique_ids(records)
    for before, after in zip(records, unique, strict=True):
        if before.id != after.id:
            kind = "image ids changed so that those of a split are distinct and of one type"
            findings.note(kind, f"{after.name}: {before.id!r} → {after.id!r}")
    return unique


def _note_gaps(splits: dict[str, list[ImageRecord]], categories: list[Category], findings: Findings) -> None:
    for split, records in splits.items():
        if not records:
            findings.note(f"the {split} split is empty")
        elif not any(len(record.boxes) for record in records):
            findings.note(f"the {split} split has no boxes")
    trained = {int(label) for record in splits["train"] for label in record.classes}
    spellings: dict[str, str] = {}
    for label, category in enumerate(categories):
        if label not in trained:
            findings.note("classes without a box in train", category.name)
        first = spellings.setdefault("".join(filter(str.isalnum, category.name.casefold())), category.name)
        if first != category.name and any(map(str.isalnum, first)):
            findings.note(
                "classes whose names differ only in case or punctuation", f"{first} / {category.name}"
            )
