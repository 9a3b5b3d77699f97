"""From labels to records: decoding every image once, and fitting its boxes to it."""

import hashlib
import os
import threading
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from contreg_d2.data.dataset.likeness import signature
from contreg_d2.data.dataset.splits import Stated
from contreg_d2.data.findings import Findings
from contreg_d2.data.formats.registry import Entry
from contreg_d2.data.formats.tree import Tree
from contreg_d2.data.records import Category, ImageRecord
from contreg_d2.runtime.imaging.decoding import ORIENTATIONS, BadImage, Header, decode, read_header, row_bands

_MOST_THREADS = 8
_LARGE_PIXELS = 12_000_000  # larger images are decoded one at a time
_ROUNDING = 0.05  # pixels past the edge that come from printing few digits, and are not worth a note


@dataclass(frozen=True)
class Scan:
    """What decoding an image showed: its upright size in pixels, a digest, its header and its signature."""

    width: int
    height: int
    digest: bytes  # of the pixels, so that a copy with other metadata or in another format matches
    header: Header
    signature: np.ndarray


def scan_images(
    root: Path, names: list[str], max_pixels: int, findings: Findings, paths: Mapping[str, Path] | None = None
) -> dict[str, Scan]:
    """Scans of the images that can be read, by name. The others become problems.

    Args:
        names: the images' paths within the folder `root`.
        paths: the files of those that lie elsewhere.
    """
    one_large_image = threading.Lock()
    remarks: dict[str, list[str]] = {name: [] for name in names}

    def scan(name: str) -> Scan | str:
        path = (paths or {}).get(name, root / name)
        try:
            header = read_header(path, max_pixels)
            with one_large_image if header.pixels > _LARGE_PIXELS else nullcontext():
                return _scan(decode(path, max_pixels, remarks[name]), header)
        except BadImage as error:
            return error.cause

    scans = {}
    pool = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1))
    try:
        results = tqdm(
            pool.map(scan, names), "Checking images", len(names), leave=False, disable=None, delay=2
        )
        for name, result in zip(names, results, strict=True):
            if isinstance(result, str):
                findings.problem(name, result)
                continue
            scans[name] = result
            for remark in remarks[name]:
                findings.note(remark, name)
            if result.header.several_pages:
                findings.note("TIFF files of which only the first page is read", name)
    finally:
        pool.shutdown(cancel_futures=True)
    return scans


def make_records(
    tree: Tree, entries: list[Entry], scans: dict[str, Scan], categories: list[Category], findings: Findings
) -> Stated:
    """A record for each entry whose image was decoded, under the entry's split."""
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
        boxes, kept = _fit_boxes(entry, scan, findings)
        record = ImageRecord(
            id=numbers[entry.image] if entry.id is None else entry.id,
            path=tree.embedded.get(entry.image, tree.root / entry.image),
            name=entry.image,
            width=scan.width,
            height=scan.height,
            boxes=boxes,
            # A name is unknown only where the file that lists the classes is itself a problem.
            classes=np.array([labels.get(entry.boxes[index].name, -1) for index in kept], np.int64),
            crowd=np.array([entry.boxes[index].crowd for index in kept], bool),
            outlines=_fit_outlines(entry, scan, kept),
            signature=scan.signature,
            stated_areas=np.array([entry.boxes[index].area for index in kept]),
        )
        stated[entry.split].append(record)
    return stated


def _fit_boxes(entry: Entry, scan: Scan, findings: Findings) -> tuple[np.ndarray, np.ndarray]:
    """N×4 pixel corners inside the upright image, and the N indices into `entry.boxes` that they are of."""
    boxes = np.array([box.corners for box in entry.boxes], np.float64).reshape(-1, 4)
    limits = np.array([scan.width, scan.height] * 2, np.float64)

    def note_each(which: np.ndarray, kind: str) -> None:
        for _ in range(np.count_nonzero(which)):
            findings.note(kind, entry.image)

    if not len(boxes):
        return boxes, np.zeros(0, np.int64)
    if entry.normalised:
        boxes *= limits
    note_each((boxes[:, 2:] < boxes[:, :2]).any(1), "boxes whose swapped corners were put in order")
    boxes = _in_upright_frame(_ordered(boxes), entry, scan, findings)
    clipped = boxes.clip(0, limits)
    sides = clipped[:, 2:] - clipped[:, :2]
    kept = (sides > 0).all(1)
    note_each(~kept, "boxes dropped because they have no area inside the image")
    note_each(kept & (np.abs(clipped - boxes) > _ROUNDING).any(1), "boxes clipped to the image")
    note_each(kept & (sides < 1).all(1), "boxes smaller than a pixel, kept; check their units")
    for _ in range(len(entry.boxes) - len(set(entry.boxes))):
        findings.note("boxes that repeat another exactly, kept", entry.image)
    return clipped[kept], np.flatnonzero(kept)


def _fit_outlines(entry: Entry, scan: Scan, kept: np.ndarray) -> list[list[np.ndarray]] | None:
    """The polygons of the boxes that `_fit_boxes` kept, in the upright image's pixels, or None."""
    if not any(entry.boxes[index].outline for index in kept):
        return None
    scale = np.array([scan.width, scan.height] if entry.normalised else [1, 1], np.float64)
    unturned = entry.stated_size not in (None, (scan.width, scan.height))
    outlines = [[points * scale for points in entry.boxes[index].outline] for index in kept]
    return [[_turned(points, scan) for points in own] for own in outlines] if unturned else outlines


def _turned(points: np.ndarray, scan: Scan) -> np.ndarray:
    """K×2 points of the image as it is stored, in the image that EXIF has transposed."""
    _, *mirrored = ORIENTATIONS[scan.header.orientation]
    return np.where(mirrored, [scan.width, scan.height] - points[:, ::-1], points[:, ::-1])


def _scan(pixels: np.ndarray, header: Header) -> Scan:
    digest = hashlib.sha1(f"{pixels.shape}{pixels.dtype}".encode(), usedforsecurity=False)
    height, width = pixels.shape[:2]
    for rows in row_bands(height, width):
        digest.update(np.ascontiguousarray(pixels[rows]).data)
    return Scan(width, height, digest.digest(), header, signature(pixels))


def _ordered(boxes: np.ndarray) -> np.ndarray:
    return np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)


def _in_upright_frame(boxes: np.ndarray, entry: Entry, scan: Scan, findings: Findings) -> np.ndarray:
    """Some tools obey EXIF and some do not. The size that the label states is the evidence of which."""
    width, height, orientation = scan.width, scan.height, scan.header.orientation
    transpose = ORIENTATIONS[orientation][0]
    if entry.stated_size is None or entry.stated_size == (width, height):
        if orientation != 1 and not (transpose and entry.stated_size and width != height):
            findings.note(
                "images turned by their EXIF orientation, with boxes taken to be drawn on the turned image; "
                "check them on the contact sheet",
                entry.image,
            )
        return boxes
    fits_unturned = (boxes[:, 2:] <= np.array([height, width]) + 1).all()
    if transpose and entry.stated_size == (height, width) and fits_unturned:
        findings.note(
            "images labelled without their EXIF orientation, whose boxes were turned too", entry.image
        )
        return _ordered(_turned(boxes.reshape(-1, 2), scan))
    turned = f" after its EXIF orientation {orientation}" if orientation != 1 else ""
    findings.problem(
        entry.image,
        f"is {width} × {height}{turned}, but {entry.source} says {entry.stated_size[0]} × "
        f"{entry.stated_size[1]}; restore the image that was labelled, or correct the size in the label",
    )
    return boxes
