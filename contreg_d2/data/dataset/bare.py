"""The folders of images without labels that go beside the labelled data: good parts and unlabelled images.

Both are sifted by names and bytes first, and then by content. A run keeps the images that it began with, but
saves only their digest. So if the first step alone gives that `saved_digest`, its result stands.
"""

import hashlib
import posixpath
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, filterfalse
from pathlib import Path

import numpy as np
from tqdm import tqdm

from contreg_d2.data.dataset.checks import scan_images
from contreg_d2.data.dataset.evidence import doubts_by_other_formats
from contreg_d2.data.dataset.fingerprint import file_digest, sample_digest, samples_digest
from contreg_d2.data.dataset.groups import (
    MOST_SHOTS,
    by_part,
    compile_pattern,
    copies_of_defective,
    find_twins,
    group_key,
    most_of_one_part,
    showing_defects,
    with_parts,
)
from contreg_d2.data.dataset.splits import FIFTHS, Fold
from contreg_d2.data.findings import Findings
from contreg_d2.data.formats.masks.pairing import pair_masks
from contreg_d2.data.formats.names import apart_from_good, named_not_good, natural
from contreg_d2.data.formats.registry import recognised_files
from contreg_d2.data.formats.tree import Tree
from contreg_d2.data.records import SPLITS, Dataset, ImageRecord, role_of
from contreg_d2.errors import UserError
from contreg_d2.runtime.imaging.decoding import BadImage, read_header
from contreg_d2.runtime.imaging.images import DEFAULT_MAX_PIXELS

_GOOD, _UNLABELLED = "DATASETS.GOOD", "DATASETS.UNLABELLED"
_SAME_PART, _KNOWN = "val or test shows the same part", "they are labelled, or good parts"
_NO_BOXES = np.zeros((0, 4)), np.zeros(0, np.int64), np.zeros(0, bool)


class BareFolder:
    """The images below the folder `path`, which the config's `key` names, as they are sifted.

    Attributes:
        records: one without boxes for each image that is left.
        digests: of the pixels of each image, by name, once they are decoded.
    """

    def __init__(self, path: str | Path, key: str, max_pixels: int) -> None:
        root = Path(path).expanduser().absolute()
        if not root.is_dir():
            raise UserError(f"{key} must be a folder of images, but {path} is no folder")
        self.key, self.tree, self.findings = key, Tree(root, max_pixels=max_pixels), Findings()
        if not self.tree.images:
            raise UserError(f"{key}: {root} holds no images")
        self.records: list[ImageRecord] = []
        self.digests: dict[str, bytes] = {}
        masks = pair_masks(self.tree).images
        listing = tqdm(self.tree.images, f"Listing {key}", leave=False, disable=None, delay=2)
        for number, name in enumerate(listing, 1):
            if name in masks:
                self.findings.note(f"images of {key} left out because they are named like masks", name)
                continue
            try:
                header = read_header(file := root / name, max_pixels)
                self.records.append(ImageRecord(number, file, name, header.width, header.height, *_NO_BOXES))
            except BadImage as error:
                self.findings.problem(name, error.cause)
        self.findings.raise_problems(root)

    def leave_out(self, names: Iterable[str], reason: str) -> None:
        """Drop these images, with a note. A mapping gives the record that each one matches."""
        twins = names if isinstance(names, Mapping) else dict.fromkeys(names)
        for record in self.records:
            if record.name in twins:
                example = f"{record.name} = {twin.name}" if (twin := twins[record.name]) else record.name
                self.findings.note(f"images of {self.key} left out because {reason}", example)
        self.records = [record for record in self.records if record.name not in twins]

    def decode(self) -> None:
        """Give each record its signature. One broken frame among thousands does not stop the work."""
        names = [record.name for record in self.records]
        scans = scan_images(self.tree.root, names, self.tree.max_pixels, Findings())
        self.leave_out(set(names) - scans.keys(), "they are damaged")
        self.records = [replace(record, signature=scans[record.name].signature) for record in self.records]
        self.digests = {name: scan.digest for name, scan in scans.items()}

    def alike(
        self, known: Sequence[ImageRecord], copies_only: bool = False, among: Container[str] | None = None
    ) -> dict[str, ImageRecord]:
        """For each decoded image, or those named in `among`, a record of `known` that shows the same part."""
        own = [record for record in self.records if among is None or record.name in among]
        return {image.name: twin for image, twin in find_twins(own, known, copies_only).items()}

    def copies(self, known: Sequence[ImageRecord]) -> dict[str, ImageRecord]:
        """For each decoded image that is one of `known`, perhaps saved again or resized, that record."""
        plain = [record for record in known if not len(record.boxes)]
        twins = self.alike(plain, among=self.alike(plain, copies_only=True))
        return _few(twins) | copies_of_defective(self.records, known, self.tree.max_pixels)

    def defective(self, known: Sequence[ImageRecord], among: Container[str]) -> dict[str, ImageRecord]:
        """For each image named in `among` that shows a part of `known` with boxes, a record of that part."""
        twins = self.alike([record for record in known if len(record.boxes)], among=among)
        few = _few(twins)
        many = {
            each: twins[each.name] for each in self.records if each.name in twins and each.name not in few
        }
        return few | showing_defects(many, self.tree.max_pixels)

    def without_designs(self, twins: dict[str, ImageRecord]) -> dict[str, ImageRecord]:
        """`twins`, from `alike`, without matches that take in too much of the folder to be one part."""
        kept = _few(twins, most_of_one_part(len(self.records)))
        for name in filterfalse(kept.__contains__, twins):
            kind = "too alike to tell their parts apart, which DATASETS.GROUP_PATTERN can name"
            self.findings.note(f"images of {self.key} {kind}", name)
        return kept

    def same_files(self, known: Iterable[ImageRecord]) -> dict[str, ImageRecord]:
        """For each image that has one, a record of `known` with its bytes. Few files are read whole."""
        sizes, by_sample = set(), defaultdict(list)
        for record in known:
            sizes.add(record.path.stat().st_size)
            by_sample[sample_digest(record.path)].append(record)
        twins = {}
        for record in (record for record in self.records if record.path.stat().st_size in sizes):
            likely = by_sample.get(sample_digest(record.path), ())
            if twin := next((t for t in likely if file_digest(t.path) == file_digest(record.path)), None):
                twins[record.name] = twin
        return twins


def without_labels(record: ImageRecord) -> ImageRecord:
    """The same image, with nothing known of its defects."""
    return ImageRecord(record.id, record.path, record.name, record.width, record.height, *_NO_BOXES)


def _few(twins: dict[str, ImageRecord], most: float = MOST_SHOTS) -> dict[str, ImageRecord]:
    """Without the crowds that match one record, which are more likely parts of one design than its shots."""
    counts = Counter(twins.values())
    return {name: twin for name, twin in twins.items() if counts[twin] <= most}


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
    """
    folder, pattern = BareFolder(path, _GOOD, max_pixels), compile_pattern(group_pattern)
    split_of = {record: role_of(split) for split, records in dataset.splits.items() for record in records}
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
            parts |= dict.fromkeys(names, f"{_GOOD}/{names[0]}")  # the labelled data may have that name too
    sifted = {record.name: replace(record, part=parts.get(record.name, "")) for record in folder.records}
    good = {split: [record for name, record in sifted.items() if splits[name] == split] for split in SPLITS}
    notes = folder.findings.notes()
    if saved_digest and samples_digest(good) != saved_digest:
        by_name: dict[str, list[ImageRecord]] = {split: [] for split in SPLITS}
        for record in listed:
            by_name[place([record.name], {})[0]].append(sifted.get(record.name, record))
        if samples_digest(by_name) == saved_digest:
            good, notes = by_name, [*first_notes, f"the run keeps its images of {_GOOD}, in their splits"]
    notes += [f"the {split} split gets no image from {_GOOD}" for split in SPLITS if not good[split]]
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
    labelled_otherwise, _ = doubts_by_other_formats(tree, recognised_files(tree))
    folder.leave_out(labelled_otherwise.keys(), "their labels speak against them")
    folder.decode()
    folder.leave_out(folder.copies(labelled), "the labelled data has them too")
    alike = folder.alike(labelled)
    folder.leave_out(folder.defective(labelled, alike), "they show a part that is labelled as defective")
    return folder.without_designs(alike)


def _dealt(key: object, fold: Fold | None) -> str:
    number = int.from_bytes(hashlib.sha256(ascii(key).encode()).digest())
    return fold.split_of(number) if fold else FIFTHS[number % len(FIFTHS)]


def with_unlabelled(
    dataset: Dataset,
    path: str | Path,
    group_pattern: str = "",
    max_pixels: int = DEFAULT_MAX_PIXELS,
    saved_digest: str = "",
) -> Dataset:
    """`dataset` with the images below the folder `path` as its `unlabelled`.

    A copy of a labelled image or of a good part is left out, and so is a picture of a part in val or test.
    """
    folder, pattern = BareFolder(path, _UNLABELLED, max_pixels), compile_pattern(group_pattern)
    for file in filter(folder.tree.has_image_for, folder.tree.ending(".txt", ".xml", ".json")):
        folder.findings.note(f"label files in {_UNLABELLED} that are not read", file)
    every = [*dataset.splits.items(), *dataset.good.items()]
    trained, val, test = (
        [r for split, own in every if role_of(split) == role for r in own] for role in SPLITS
    )
    scored = val + test
    groups = {group_key(record.name, pattern) for record in scored} - {None}
    folder.leave_out(folder.same_files(scored), "val or test has them too")
    folder.leave_out([r.name for r in folder.records if group_key(r.name, pattern) in groups], _SAME_PART)
    folder.leave_out(folder.same_files(trained), _KNOWN)
    if not saved_digest or samples_digest({"train": folder.records}) != saved_digest:
        folder.decode()
        folder.leave_out(folder.without_designs(folder.alike(scored)) | folder.copies(scored), _SAME_PART)
        folder.leave_out(folder.copies(trained), _KNOWN)
    notes = folder.findings.notes()
    if not folder.records:
        raise UserError(f"{_UNLABELLED}: no image of {path} is left to learn from: {'; '.join(notes)}")
    return replace(dataset, unlabelled=folder.records, notes=dataset.notes + notes)
