"""A folder of images without labels, and those of them that other records show too."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

import numpy as np
from tqdm import tqdm

from contreg_d2.data.dataset.checks import scan_images
from contreg_d2.data.dataset.evidence import MOST_SHOTS, copies_of_defective, showing_defects
from contreg_d2.data.dataset.fingerprint import file_digest, sample_digest
from contreg_d2.data.dataset.likeness import find_alike
from contreg_d2.data.findings import Findings
from contreg_d2.data.formats.masks.pairing import pair_masks
from contreg_d2.data.formats.tree import Tree
from contreg_d2.data.records import ImageRecord, signatures
from contreg_d2.errors import UserError
from contreg_d2.runtime.imaging.decoding import BadImage, read_header

_LONGEST_FILM = 40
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
                header = read_header(root / name, max_pixels)
            except BadImage as error:
                self.findings.problem(name, error.cause)
                continue
            self.records.append(
                ImageRecord(number, root / name, name, header.width, header.height, *_NO_BOXES)
            )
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
        known = [record for record in known if record.signature is not None]
        twins = find_alike(signatures(own), signatures(known), copies_only)
        return {each.name: known[twin] for each, twin in zip(own, twins.tolist(), strict=True) if twin >= 0}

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
        kept = _few(twins, max(_LONGEST_FILM, len(self.records) / 5))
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
        for record in self.records:
            likely = (
                by_sample.get(sample_digest(record.path), ()) if record.path.stat().st_size in sizes else ()
            )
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
