"""Digests that tell whether a data set has changed since a run read it."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from contreg_d2.data.formats.shapes import outer_edges
from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.errors import UserError

_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class Fingerprint:
    """Hexadecimal SHA-256 digests of a data set. No path or time of a file goes into them.

    Attributes:
        images: of the bytes of each split's image files, in order.
        labels: of the classes, and of each image's boxes and outer edges to a thousandth of a pixel.
        good: of `sample_digest` of each file of DATASETS.GOOD, by split.
        unlabelled: likewise, of DATASETS.UNLABELLED.
    """

    images: str
    labels: str
    good: str
    unlabelled: str

    def differences(self, other: "Fingerprint") -> list[str]:
        """The names of the fields in which two fingerprints differ."""
        return [part.name for part in fields(self) if getattr(self, part.name) != getattr(other, part.name)]


def fingerprint(dataset: Dataset) -> Fingerprint:
    """The fingerprint of a data set. It reads each labelled image's file once, and decodes none."""
    labels = hashlib.sha256(json.dumps([(each.id, each.name) for each in dataset.categories]).encode())
    for split, records in sorted(dataset.splits.items()):
        for record in records:
            outlines = [list(map(_rounded, outer_edges(polygons))) for polygons in record.outlines or []]
            marks = [split, _rounded(record.boxes), record.classes.tolist(), record.crowd.tolist(), outlines]
            labels.update(json.dumps(marks).encode())
    good, unlabelled = samples_digest(dataset.good), samples_digest({"train": dataset.unlabelled})
    return Fingerprint(_of_files(dataset.splits, file_digest), labels.hexdigest(), good, unlabelled)


def samples_digest(splits: Mapping[str, list[ImageRecord]]) -> str:
    """What a `Fingerprint` holds of images without labels."""
    return _of_files(splits, sample_digest)


def file_digest(path: Path) -> bytes:
    """The SHA-256 of a file."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def sample_digest(path: Path) -> bytes:
    """The SHA-256 of a file's size and of 4 KiB each from its start, middle and end."""
    with path.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        digest = hashlib.sha256(str(size).encode())
        for start in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
            stream.seek(start)
            digest.update(stream.read(_SAMPLE_BYTES))
    return digest.digest()


def _of_files(splits: Mapping[str, list[ImageRecord]], digest: Callable[[Path], bytes]) -> str:
    total = hashlib.sha256()
    try:
        with ThreadPoolExecutor(8) as pool:
            for split, records in sorted(splits.items()):
                total.update(split.encode() + b"".join(pool.map(digest, (each.path for each in records))))
    except OSError as error:
        raise UserError(f"{error.filename}: cannot be read: {error.strerror}") from error
    return total.hexdigest()


def _rounded(coordinates: np.ndarray) -> list[int]:
    return [round(1000 * value) for value in coordinates.ravel().tolist()]
