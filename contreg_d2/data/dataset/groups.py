"""Which records show the same thing: the shots of one part, which must share a split, and copies."""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import TypeVar

import cv2
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from contreg_d2.data.dataset.likeness import find_alike, group_alike
from contreg_d2.data.findings import Findings
from contreg_d2.data.formats.names import natural, stem
from contreg_d2.data.records import ImageRecord, signatures
from contreg_d2.errors import UserError
from contreg_d2.runtime.imaging.images import read_image

_KEY = "DATASETS.GROUP_PATTERN (--group-pattern)"
_ROBOFLOW_COPY = re.compile(r"([^/]+)\.rf\.[0-9a-f]{32}\.\w+$")
MOST_SHOTS = 8  # of one part; more alike images are a film, or parts of one design
_LONGEST_FILM = 40
_COMPARED_SIDE = 2048
_SAME_PLACE = 0.05  # of an image's side

Key = TypeVar("Key")


def compile_pattern(pattern: str) -> re.Pattern[str] | None:
    """DATASETS.GROUP_PATTERN as a regular expression; None if it is empty."""
    try:
        return re.compile(pattern) if pattern else None
    except re.error as error:
        raise UserError(f"{_KEY} {pattern!r} is not a regular expression: {error}") from error


def group_key(name: str, pattern: re.Pattern[str] | None) -> Hashable | None:
    """What the pattern captures in an image's name, or None if it does not match."""
    match = pattern and pattern.search(name if "/" in pattern.pattern else posixpath.basename(name))
    return match.groups() or match[0] if match else None


def stated_part(name: str, pattern: re.Pattern[str] | None) -> str:
    """The part that an image's name states, under the pattern or as one of Roboflow's copies, or ""."""
    if (key := group_key(name, pattern)) is not None:
        return "/".join(text or "" for text in key) if isinstance(key, tuple) else str(key)
    return match[1] if (match := _ROBOFLOW_COPY.search(name)) else ""


def defective_as_a_whole(record: ImageRecord) -> bool:
    """Whether an image is only known to have a defect somewhere, which one crowd box over all of it says."""
    return record.crowd.tolist() == [True] and record.boxes.tolist() == [[0, 0, record.width, record.height]]


def most_of_one_part(images: int) -> float:
    """How many of a folder's `images` content alone may take for one part."""
    return max(_LONGEST_FILM, images / 5)


def with_parts(
    splits: Mapping[Key, list[ImageRecord]],
    digests: Mapping[str, bytes],
    group_pattern: str,
    findings: Findings,
) -> dict[Key, list[ImageRecord]]:
    """The records, which must have signatures, with `part` set where names or several shots show one.

    Args:
        digests: a digest of the pixels for each image name.
        group_pattern: DATASETS.GROUP_PATTERN.
    """
    every = {record.name: record for records in splits.values() for record in records}
    names, pattern = sorted(every, key=natural), compile_pattern(group_pattern)
    sets = DisjointSet(names)
    originals = {name: match[1] for name in names if (match := _ROBOFLOW_COPY.search(name))}
    groups = {name: stated_part(name, pattern) for name in digests if group_key(name, pattern) is not None}
    if pattern and not groups:
        raise UserError(f"{_KEY} {pattern.pattern!r} matches no file name, such as {next(iter(digests))}")
    for name in (name for name in digests if pattern and name not in groups):
        findings.note("images that the group pattern does not match, each a group of its own", name)
    for keys in (_alike([every[name] for name in names], findings), digests, originals, groups):
        first_with: dict[Hashable, str] = {}
        for name in filter(keys.__contains__, names):
            sets.merge(name, first_with.setdefault(keys[name], name))
    parts: dict[str, str] = {}
    for shots in sets.subsets():
        stated = list(filter(None, (stated_part(name, pattern) for name in shots)))
        if stated or len(shots) > 1:
            # Copies get longer names and later shots higher numbers, so new ones seldom rename the part.
            parts |= dict.fromkeys(shots, min(stated or shots, key=lambda name: (len(name), natural(name))))
    return {
        split: [replace(record, part=parts.get(record.name, "")) for record in records]
        for split, records in splits.items()
    }


def _alike(records: list[ImageRecord], findings: Findings) -> dict[str, Hashable]:
    """By name, a key that the images of one part share, as far as their content tells."""
    # Shots of one part tend to follow each other, by name or by the number that ends it.
    serials = [natural("".join(re.findall(r"\d+", stem(record.name))[-1:])) for record in records]
    orders = range(len(records)), sorted(range(len(records)), key=serials.__getitem__)
    suspects = dict.fromkeys(pair for order in orders for pair in pairwise(order))
    numbers = group_alike(signatures(records), suspects)
    crowded = np.bincount(numbers) > most_of_one_part(len(records))
    places: dict[int, list[np.ndarray]] = defaultdict(list)
    keys: dict[str, Hashable] = {}
    for record, number in zip(records, numbers.tolist(), strict=True):
        if not crowded[number]:
            keys[record.name] = number
            continue
        # So many are more likely one product, with defects too small for a signature. The labels tell.
        findings.note(f"images too alike to tell their parts apart, which {_KEY} can name", record.name)
        if len(record.boxes) and not defective_as_a_whole(record):
            place, known = (record.boxes / ([record.width, record.height] * 2)).mean(0), places[number]
            near = np.flatnonzero(np.abs(np.array([*known, place]) - place).max(1) < _SAME_PLACE)[0]
            known += [place] if near == len(known) else []
            keys[record.name] = number, near
    return keys


def by_part(records: Iterable[ImageRecord]) -> list[list[ImageRecord]]:
    """The shots of each part. An image that is listed twice is kept once."""
    shots = defaultdict(list)
    for record in {record.name: record for record in records}.values():
        shots[record.part or record.name].append(record)
    return list(shots.values())


def note_leaks(splits: Mapping[str, list[ImageRecord]], findings: Findings) -> None:
    """Note the parts that lie in more than one split."""
    places: dict[str, dict[str, str]] = defaultdict(dict)
    for split, records in splits.items():
        for record in records:
            places[record.part or record.name].setdefault(split, record.name)
    for place in places.values():
        if len(place) > 1:
            example = " = ".join(f"{name} in {split}" for split, name in place.items())
            findings.note("parts with shots in more than one split, which inflates scores", example)


def find_twins(
    images: Sequence[ImageRecord], known: Iterable[ImageRecord], copies_only: bool = False
) -> dict[ImageRecord, ImageRecord]:
    """For each of `images` that has one, a record of `known` that shows the same part. See `find_alike`."""
    decoded = [record for record in known if record.signature is not None]
    twins = find_alike(signatures(images), signatures(decoded), copies_only).tolist()
    return {image: decoded[twin] for image, twin in zip(images, twins, strict=True) if twin >= 0}


def copies_of_defective(
    images: Sequence[ImageRecord], known: Iterable[ImageRecord], max_pixels: int
) -> dict[str, ImageRecord]:
    """For each of `images` that is a copy of one of `known` with boxes, by name, that record."""
    boxed = [record for record in known if len(record.boxes)]
    return showing_defects(find_twins(images, boxed, copies_only=True), max_pixels)


def showing_defects(twins: Mapping[ImageRecord, ImageRecord], max_pixels: int) -> dict[str, ImageRecord]:
    """By name, the twins of those images that do not plainly lack their twin's defects."""
    found: dict[str, ImageRecord] = {}
    for twin, pairs in groupby(sorted(twins.items(), key=lambda pair: pair[1].name), lambda pair: pair[1]):
        shows_defect = _defect_test(twin, max_pixels)
        found |= {image.name: twin for image, _ in pairs if shows_defect(image)}
    return found


def _defect_test(boxed: ImageRecord, max_pixels: int) -> Callable[[ImageRecord], bool]:
    """Whether an image agrees with this one in a box as well as elsewhere. Signatures miss small defects."""

    def grey(record: ImageRecord) -> np.ndarray:
        pixels = read_image(record.path, None, max_pixels)
        return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.shape[2] == 3 else pixels

    original = grey(boxed)

    def shows_defect(other: ImageRecord) -> bool:
        scale = min(1, other.width / boxed.width, _COMPARED_SIDE / max(boxed.width, boxed.height))
        size = math.ceil(boxed.width * scale), math.ceil(boxed.height * scale)
        first, second = (
            cv2.resize(each, size, interpolation=cv2.INTER_AREA) for each in (original, grey(other))
        )
        gain = cv2.mean(first)[0] / max(cv2.mean(second)[0], 1)
        # Blurred, against the ripples of JPEG.
        difference = np.abs(cv2.GaussianBlur(first - np.float32(gain) * second, (0, 0), 1))
        limit = 3 * np.median(difference[::4, ::4]) + 2
        if defective_as_a_whole(boxed):  # the defect may be anywhere
            return bool(np.sqrt(cv2.blur(difference**2, (7, 7)).max()) <= limit)
        corners = np.hstack([np.floor(boxed.boxes[:, :2] * scale), np.ceil(boxed.boxes[:, 2:] * scale)])
        inside = (difference[y0:y1, x0:x1] for x0, y0, x1, y1 in corners.astype(int))
        return any(np.sqrt(np.mean(each**2)) <= limit for each in inside)

    return shows_defect
