"""Images that must share a split, because they show the same thing."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from contreg_d2.data.dataset.likeness import group_alike
from contreg_d2.data.findings import Findings
from contreg_d2.data.formats.names import natural, stem
from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError

_KEY = "DATASETS.GROUP_PATTERN (--group-pattern)"
_ROBOFLOW_COPY = re.compile(r"([^/]+)\.rf\.[0-9a-f]{32}\.\w+$")
_MOST_SHOTS = 40  # that content alone may join, or a fifth of all images if that is more
_SAME_PLACE = 0.05  # of an image's side

# A kind of duplicate -> image name -> a key that duplicates of that kind share
Duplicates = dict[str, Mapping[str, Hashable]]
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


def find_duplicates(
    digests: Mapping[str, bytes], pattern: re.Pattern[str] | None, findings: Findings
) -> Duplicates:
    """Exact and near duplicates: identical pixels, Roboflow's copies, and the groups of `pattern`.

    Args:
        digests: a digest of the pixels for each image name.
    """
    originals = {name: match[1] for name in digests if (match := _ROBOFLOW_COPY.search(name))}
    duplicates: Duplicates = {"identical images": digests, "Roboflow copies of one image": originals}
    if pattern:
        keys = {}
        for name in digests:
            if group_key(name, pattern) is not None:
                keys[name] = stated_part(name, pattern)
            else:
                findings.note("images that the group pattern does not match, each a group of its own", name)
        if not keys:
            raise UserError(f"{_KEY} {pattern.pattern!r} matches no file name, such as {next(iter(digests))}")
        duplicates["images of one group"] = keys
    return duplicates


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
    by_name = find_duplicates(digests, pattern, findings).values()
    for keys in (_alike([every[name] for name in names], findings), *by_name):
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
    numbers = group_alike([record.signature for record in records if record.signature is not None], suspects)
    crowded = np.bincount(numbers) > max(_MOST_SHOTS, len(records) / 5)
    places: dict[int, list[np.ndarray]] = defaultdict(list)
    keys: dict[str, Hashable] = {}
    for record, number in zip(records, numbers.tolist(), strict=True):
        if not crowded[number]:
            keys[record.name] = number
            continue
        # So many are more likely one product, with defects too small for a signature. The labels tell.
        findings.note(f"images too alike to tell their parts apart, which {_KEY} can name", record.name)
        if len(record.boxes):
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
