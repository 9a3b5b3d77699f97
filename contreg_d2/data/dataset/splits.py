"""Stratified splits and subsets that depend on names and labels alone."""

import hashlib
import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Mapping

from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError

Group = list[ImageRecord]


def stratified_split(groups: list[Group], shares: Mapping[str, float]) -> dict[str, list[ImageRecord]]:
    """Deal whole groups to the splits in proportion to `shares`. The first split gets every class."""
    first = next(iter(shares))
    dealt: dict[str, list[Group]] = {split: [] for split in shares}
    owed = dict.fromkeys(shares, 0.0)  # images; what rounding leaves over carries into the next stratum
    for stratum in _strata(groups, salt="split"):
        for split, share in shares.items():
            owed[split] += share * sum(map(len, stratum))
        for index, group in enumerate(sorted(stratum, key=len, reverse=True)):
            claims = {split: (owed[split] - len(group) / 2) / shares[split] for split in shares}
            chosen = max(claims, key=claims.__getitem__) if index else first
            dealt[chosen].append(group)
            owed[chosen] -= len(group)
    for split in shares:
        if not dealt[split] and len(dealt[first]) > 1:
            dealt[split].append(dealt[first].pop())
    return {split: [record for group in held for record in group] for split, held in dealt.items()}


def train_subset(records: list[ImageRecord], fraction: float, seed: int) -> list[ImageRecord]:
    """A stratified share of `records`, in their order. For one seed, a smaller share lies in a larger."""
    if not 0 < fraction <= 1:
        raise UserError(f"DATASETS.TRAIN_FRACTION must be above 0 and at most 1, not {fraction}")
    # One ranking serves every fraction: an image of each class, then all classes at an even pace.
    rank = {}
    for stratum in _strata([[record] for record in records], salt=str(seed)):
        for index, (record,) in enumerate(stratum):
            pace = (index + 0.5) / len(stratum) if index else 0
            rank[record] = (pace, not len(record.boxes), _shuffled(record, str(seed)))
    chosen = set(sorted(records, key=rank.__getitem__)[: max(1, round(fraction * len(records)))])
    return [record for record in records if record in chosen]


def _strata(groups: list[Group], salt: str) -> list[list[Group]]:
    """The groups by their rarest class, rare classes first, shuffled. Those without boxes come last."""
    classes = [{int(label) for record in group for label in record.classes} for group in groups]
    frequency = Counter(label for present in classes for label in present)
    strata = defaultdict(list)
    for group, present in zip(groups, classes, strict=True):
        strata[min(((frequency[label], label) for label in present), default=(len(groups) + 1, 0))].append(
            group
        )
    return [
        sorted(strata[key], key=lambda group: min(_shuffled(record, salt) for record in group))
        for key in sorted(strata)
    ]


def _shuffled(record: ImageRecord, salt: str) -> tuple[bytes, str]:
    """A sort key from the file's stem, so that exporting to another layout keeps the order."""
    stem = posixpath.splitext(posixpath.basename(record.name))[0]
    return hashlib.sha256(os.fsencode(f"{salt}/{stem}")).digest(), record.name
