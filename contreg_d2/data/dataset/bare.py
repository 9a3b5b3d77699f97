"""Folders of images without labels, listed by their headers alone."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from tqdm import tqdm

from contreg_d2.data.dataset.fingerprint import file_digest, sample_digest
from contreg_d2.data.findings import Findings
from contreg_d2.data.formats.masks.pairing import pair_masks
from contreg_d2.data.formats.tree import Tree
from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.runtime.imaging.decoding import BadImage, read_header


def list_bare_images(path: str | Path, key: str, max_pixels: int, findings: Findings) -> list[ImageRecord]:
    """A record without boxes for each image in the folder `path`, which the config's `key` names."""
    root = Path(path).expanduser().absolute()
    if not root.is_dir():
        raise UserError(f"{key} must be a folder of images, but {path} is no folder")
    tree = Tree(root)
    if not tree.images:
        raise UserError(f"{key}: {root} holds no images")
    for file in filter(tree.has_image_for, tree.ending(".txt", ".xml", ".json")):
        findings.note(f"label files in {key} that are not read", file)
    masks, records = pair_masks(tree).images, []
    for number, name in enumerate(tqdm(tree.images, f"Listing {key}", leave=False, disable=None, delay=2), 1):
        if name in masks:
            findings.note(f"images of {key} left out because they are named like masks", name)
            continue
        try:
            header = read_header(root / name, max_pixels)
        except BadImage as error:
            findings.problem(name, error.cause)
            continue
        records.append(ImageRecord(number, root / name, name, header.width, header.height, *_NO_BOXES))
    findings.raise_problems(root)
    return records


def without_labels(record: ImageRecord) -> ImageRecord:
    """The same image, with nothing known of its defects."""
    return ImageRecord(record.id, record.path, record.name, record.width, record.height, *_NO_BOXES)


def copy_test(records: Iterable[ImageRecord]) -> Callable[[Path], bool]:
    """A test of whether a file has the bytes of one of `records`, which reads whole files only if it may."""
    sizes, by_sample = set(), defaultdict(list)
    for record in records:
        sizes.add(record.path.stat().st_size)
        by_sample[sample_digest(record.path)].append(record.path)

    def is_copy(path: Path) -> bool:
        alike = by_sample.get(sample_digest(path)) if path.stat().st_size in sizes else None
        return alike is not None and file_digest(path) in map(file_digest, alike)

    return is_copy


_NO_BOXES = np.zeros((0, 4)), np.zeros(0, np.int64), np.zeros(0, bool)
