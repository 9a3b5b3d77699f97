"""A folder, as a labelling tool saved it, to a checked and split `Dataset`."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from contreg_d2.data.dataset.checks import Scan, fit_boxes, fit_outlines, scan_images
from contreg_d2.data.dataset.coco_export import with_unique_ids
from contreg_d2.data.dataset.groups import Likenesses, compile_pattern, find_likenesses, group, note_leaks
from contreg_d2.data.dataset.own_splits import entries_with_splits
from contreg_d2.data.dataset.splits import stratified_split
from contreg_d2.data.findings import Findings
from contreg_d2.data.formats import read_labels
from contreg_d2.data.formats.labels import Entry
from contreg_d2.data.formats.tree import Tree
from contreg_d2.data.options import ReadOptions
from contreg_d2.data.records import SPLITS, Category, Dataset, ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.runtime.images import DEFAULT_MAX_PIXELS

# Records by the split that the folder puts them in, or None
Stated = dict[str | None, list[ImageRecord]]


def load_dataset(
    path: str | Path,
    *,
    format: str = "auto",
    group_pattern: str = "",
    max_pixels: int = DEFAULT_MAX_PIXELS,
    saved_splits: Mapping[str, list[str]] | None = None,
    options: ReadOptions | None = None,
) -> Dataset:
    """Read, check and split the folder `path`. One `UserError` lists every file that cannot be used.

    `group_pattern` is a regular expression: images whose names give the same captures share a split.
    `saved_splits` maps splits to `ImageRecord.name`s, and takes the place of any other assignment.
    """
    root = Path(path).expanduser().absolute()
    if not root.is_dir():
        cause = "is a file" if root.exists() else "does not exist"
        raise UserError(f"{path} {cause}; give the folder that holds the images and their labels")
    pattern = compile_pattern(group_pattern)
    findings = Findings()
    tree = Tree(root, options, max_pixels)
    format, labels = read_labels(tree, format, findings)
    entries = entries_with_splits(tree, labels, labels.lists_every_image, findings)
    scans = scan_images(root, sorted({entry.image for entry in entries}), max_pixels, findings)
    stated = _make_records(root, entries, scans, labels.categories, findings)
    findings.raise_problems(root)
    if not scans:
        raise UserError(f"{root}: the {format} labels name no images")

    likenesses = find_likenesses({name: scan.digest for name, scan in scans.items()}, pattern, findings)
    if saved_splits is None:
        assigned, origin = _complete(stated, likenesses, findings)
    else:
        assigned, origin = _restore(stated, saved_splits, root, findings), "saved with the run"
    splits = {split: _in_final_order(assigned.get(split, []), findings) for split in SPLITS}
    note_leaks(splits, likenesses, findings)
    _note_gaps(splits, labels.categories, findings)
    return Dataset(root, format, labels.categories, splits, findings.notes(), origin)


def _make_records(
    root: Path, entries: list[Entry], scans: dict[str, Scan], categories: list[Category], findings: Findings
) -> Stated:
    labels = {category.name: index for index, category in enumerate(categories)}
    numbers = {name: number for number, name in enumerate(scans, 1)}
    sources: dict[tuple[str, str | None], str] = {}
    stated: Stated = defaultdict(list)
    for entry in entries:
        if (entry.image, entry.split) in sources:
            both = " and ".join(dict.fromkeys([sources[entry.image, entry.split], entry.source]))
            findings.problem(entry.image, f"is labelled twice, in {both}; keep one")
        sources[entry.image, entry.split] = entry.source
        if (scan := scans.get(entry.image)) is None:
            continue
        boxes, kept = fit_boxes(entry, scan, findings)
        record = ImageRecord(
            id=numbers[entry.image] if entry.id is None else entry.id,
            path=root / entry.image,
            name=entry.image,
            width=scan.width,
            height=scan.height,
            boxes=boxes,
            # A name is unknown only where the file that lists the classes is itself a problem.
            classes=np.array([labels.get(entry.boxes[index].name, -1) for index in kept], np.int64),
            crowd=np.array([entry.boxes[index].crowd for index in kept], bool),
            outlines=fit_outlines(entry, scan, kept),
        )
        stated[entry.split].append(record)
    return stated


def _complete(
    stated: Stated, likenesses: Likenesses, findings: Findings
) -> tuple[dict[str, list[ImageRecord]], str]:
    """The folder's own splits, with those that training needs added, and where they come from."""
    own = {split: stated[split] for split in SPLITS if split in stated}
    rest = stated.get(None, [])
    if "train" not in own and rest:
        own["train"], rest = rest, []
    for record in rest:
        findings.note("images left out because they are in none of the folder's splits", record.name)
    if len(own) == 1:
        (records,) = own.values()
        shares = {"train": 0.6, "val": 0.2, "test": 0.2}
        return stratified_split(group(records, likenesses), shares), "made 6:2:2, stratified by class"
    if "train" in own and "val" not in own:
        carved = stratified_split(group(own["train"], likenesses), {"train": 0.75, "val": 0.25})
        return own | carved, "the folder's own, with a quarter of train set aside as val"
    return own, "the folder's own"


def _restore(
    stated: Stated, saved: Mapping[str, list[str]], root: Path, findings: Findings
) -> dict[str, list[ImageRecord]]:
    anywhere = {record.name: record for records in stated.values() for record in records}
    splits = {}
    for split in SPLITS:
        known = anywhere | {record.name: record for record in stated.get(split, [])}
        for name in saved.get(split, []):
            if name not in known:
                findings.problem(name, f"is in the run's saved {split} split, but no longer in the data set")
        splits[split] = [known[name] for name in saved.get(split, []) if name in known]
    findings.raise_problems(root)
    for name in sorted(anywhere.keys() - {record.name for records in splits.values() for record in records}):
        findings.note("images left out because they are not in the run's saved splits", name)
    return splits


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
