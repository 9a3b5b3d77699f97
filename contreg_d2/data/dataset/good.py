"""DATASETS.GOOD: a folder of defect-free parts, beside the labelled data."""

import hashlib
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path

from contreg_d2.data.dataset.bare import BareFolder
from contreg_d2.data.dataset.fingerprint import samples_digest
from contreg_d2.data.dataset.groups import by_part, compile_pattern, group_key, with_parts
from contreg_d2.data.dataset.splits import Fold
from contreg_d2.data.dataset.unused import doubts_by_other_formats
from contreg_d2.data.findings import Findings
from contreg_d2.data.formats.names import apart_from_good, named_not_good, natural
from contreg_d2.data.formats.registry import FORMAT_REGISTRY
from contreg_d2.data.records import SPLITS, Dataset, ImageRecord
from contreg_d2.runtime.imaging.images import DEFAULT_MAX_PIXELS

_KEY = "DATASETS.GOOD"
_FIFTHS = ("train", "train", "train", "val", "test")


def with_good_parts(
    dataset: Dataset,
    path: str | Path,
    group_pattern: str = "",
    max_pixels: int = DEFAULT_MAX_PIXELS,
    fold: Fold | None = None,
    saved_digest: str = "",
) -> Dataset:
    """`dataset` with the images below the folder `path` as its `good`, unless something speaks against them.

    A part that the labelled data has too goes to the same split as there. Any other is dealt 6:2:2 by a hash
    of its group under `group_pattern`, or else of its first shot's name, so new parts move no old ones.
    With a `fold`, the hash deals the parts to folds instead, which take turns as the labelled ones do.

    Args:
        saved_digest: `Fingerprint.good` of a run. If names alone give that, the run keeps what they give.
    """
    folder, pattern = BareFolder(path, _KEY, max_pixels), compile_pattern(group_pattern)
    split_of = {record: split for split, records in dataset.splits.items() for record in records}
    by_key = {group_key(record.name, pattern): record for record in reversed(split_of)}
    folder.leave_out(folder.same_files(split_of), "the labelled data has them too")
    listed, first_notes = folder.records, folder.findings.notes()
    keys = {record.name: key for record in listed if (key := group_key(record.name, pattern)) is not None}

    def place(names: list[str], alike: Mapping[str, ImageRecord]) -> tuple[str, ImageRecord | None]:
        """The split of one part's shots, and a labelled image of that part."""
        own_keys = [keys[name] for name in names if name in keys]
        if twins := list(filter(None, [*map(by_key.get, own_keys), *map(alike.get, names)])):
            twin = min(twins, key=lambda record: SPLITS.index(split_of[record]))
            return split_of[twin], twin
        return _dealt(own_keys[0] if own_keys else posixpath.splitext(names[0])[0], fold), None

    alike = _sift(folder, dataset)
    matched = group_pattern if any(record.name in keys for record in folder.records) else ""
    splits: dict[str, str] = {}
    parts: dict[str | ImageRecord, str] = {}  # of good images by name, and of labelled records
    for shots in by_part(with_parts({None: folder.records}, folder.digests, matched, Findings())[None]):
        names = sorted((shot.name for shot in shots), key=lambda name: (len(name), natural(name)))
        split, twin = place(names, alike)
        splits |= dict.fromkeys(names, split)
        if twin:
            parts |= dict.fromkeys([twin, *names], twin.part or twin.name)
        elif names[1:]:
            parts |= dict.fromkeys(names, f"{_KEY}/{names[0]}")  # the labelled data may have that name too
    sifted = {record.name: replace(record, part=parts.get(record.name, "")) for record in folder.records}
    good = {split: [record for name, record in sifted.items() if splits[name] == split] for split in SPLITS}
    notes = folder.findings.notes()
    if saved_digest and samples_digest(good) != saved_digest:
        by_name: dict[str, list[ImageRecord]] = {split: [] for split in SPLITS}
        for record in listed:
            by_name[place([record.name], {})[0]].append(sifted.get(record.name, record))
        if samples_digest(by_name) == saved_digest:
            good, notes = by_name, [*first_notes, f"the run keeps its images of {_KEY}, in their splits"]
    notes += [f"the {split} split gets no image from {_KEY}" for split in SPLITS if not good[split]]
    labelled = {
        split: [replace(record, part=parts[record]) if record in parts else record for record in records]
        for split, records in dataset.splits.items()
    }
    return replace(dataset, splits=labelled, good=good, notes=dataset.notes + notes)


def _sift(folder: BareFolder, dataset: Dataset) -> dict[str, ImageRecord]:
    """Leave out the images in doubt. Returns, by name, the labelled images that show the others' parts."""
    labelled = list(chain(*dataset.splits.values()))
    classes = {dataset.categories[label].name for record in labelled for label in record.classes}
    names, tree = [record.name for record in folder.records], folder.tree
    folder.leave_out(named_not_good(names, classes, mostly_good=True), "their names speak against them")
    folder.leave_out(apart_from_good(names), "their folder lies beside one that is called good")
    formats = {name: files for name, format in FORMAT_REGISTRY.items() if (files := format.recognise(tree))}
    folder.leave_out(set(doubts_by_other_formats(tree, formats)[0]), "their labels speak against them")
    folder.decode()
    folder.leave_out(folder.copies(labelled), "the labelled data has them too")
    alike = folder.alike(labelled)
    folder.leave_out(folder.defective(labelled, alike), "they show a part that is labelled as defective")
    return folder.without_designs(alike)


def _dealt(key: object, fold: Fold | None) -> str:
    number = int.from_bytes(hashlib.sha256(ascii(key).encode()).digest())
    return fold.split_of(number) if fold else _FIFTHS[number % len(_FIFTHS)]
