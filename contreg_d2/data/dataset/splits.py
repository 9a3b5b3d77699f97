"""The splits of a data set: the folder's own, those made here, folds, or those that a run saved."""

import hashlib
import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from contreg_d2.data.dataset.groups import by_part, note_leaks, with_parts
from contreg_d2.data.findings import Findings
from contreg_d2.data.formats.names import in_good_folder
from contreg_d2.data.records import SPLITS, ImageRecord
from contreg_d2.errors import UserError

Group = list[ImageRecord]
# Records by the split that the folder puts them in, or None
Stated = dict[str | None, list[ImageRecord]]
_SHARES = {"train": 0.6, "val": 0.2, "test": 0.2}


@dataclass(frozen=True)
class Fold:
    """One turn of a cross-validation: of `count` folds, number `index` is test and the next is val."""

    index: int
    count: int

    def __post_init__(self) -> None:
        if self.count < 3:
            raise UserError(
                f"DATASETS.FOLDS must be 0 for no cross-validation, or 3 or more, not {self.count}"
            )
        if not 0 <= self.index < self.count:
            raise UserError(f"DATASETS.FOLD must be from 0 to {self.count - 1}, not {self.index}")

    def split_of(self, number: int) -> str:
        """The split that the fold `number` serves as in this turn."""
        return {0: "test", 1: "val"}.get((number - self.index) % self.count, "train")


def split_records(
    stated: Stated,
    digests: Mapping[str, bytes],
    findings: Findings,
    *,
    root: Path,
    spare_good: Container[str],
    group_pattern: str,
    saved: Mapping[str, list[str]] | None,
    fold: Fold | None,
) -> tuple[dict[str, list[ImageRecord]], str]:
    """The records of each split, with their parts, and the splits' origin in words.

    Args:
        stated: the records of the folder `root`, with their signatures.
        digests: a digest of the pixels for each image name.
        spare_good: the names of good parts that join train if they are in no split.
        saved: image names by split, which take the place of any other assignment.
    """
    stated = with_parts(stated, digests, group_pattern, findings)
    if saved is not None:
        splits, origin = restore_splits(stated, saved, root, findings), "saved with the run"
    else:
        splits, origin = complete_splits(stated, spare_good, findings)
        if fold:
            if any(stated.keys()):
                findings.note("cross-validation ignores the folder's own splits")
            splits = fold_splits(chain(*splits.values()), fold)
            origin = f"fold {fold.index} of {fold.count}, stratified by class"
    splits = {split: splits.get(split, []) for split in SPLITS}
    note_leaks(splits, findings)
    return splits, origin


def complete_splits(
    stated: Stated, spare_good: Container[str], findings: Findings
) -> tuple[dict[str, list[ImageRecord]], str]:
    """The folder's own splits, with those that training needs added, and their origin in words.

    Args:
        spare_good: the names of good parts that join train if they are in no split.
    """
    own = {split: stated[split] for split in SPLITS if split in stated}
    rest = stated.get(None, [])
    if "train" not in own and rest:
        own["train"], rest = rest, []
    spare = [record for record in rest if record.name in spare_good]
    for record in rest:
        fate = "good parts added to train" if record.name in spare_good else "images left out"
        findings.note(f"{fate} because they are in none of the folder's splits", record.name)
    every = {record.name: record for records in [*own.values(), spare] for record in records}
    if len(own) == 1:
        return stratified_split(by_part(every.values()), _SHARES), "made 6:2:2, stratified by class"
    only_good = all(in_good_folder(each.name) and not len(each.boxes) for each in own.get("train", []))
    if "train" in own and only_good and any(len(record.boxes) for record in every.values()):
        origin = "made 6:2:2, stratified by class, because the folder's own train has only good parts"
        return stratified_split(by_part(every.values()), _SHARES), origin
    origin = "the folder's own"
    if "train" in own and "val" not in own:
        own |= stratified_split(by_part(own["train"]), {"train": 0.75, "val": 0.25})
        origin += ", with a quarter of train set aside as val"
    return own | {"train": own.get("train", []) + spare}, origin


def restore_splits(
    stated: Stated, saved: Mapping[str, list[str]], root: Path, findings: Findings
) -> dict[str, list[ImageRecord]]:
    """The records of the names in `saved`. A name that the folder `root` has lost is an error."""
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


def fold_splits(records: Iterable[ImageRecord], fold: Fold) -> dict[str, list[ImageRecord]]:
    """The splits of one turn. The folds are stratified by class, and no group of duplicates is parted."""
    groups = by_part(records)
    shares = {str(number): 1 / fold.count for number in range(min(fold.count, len(groups)))}
    folds = stratified_split(groups, shares)
    if sum(map(bool, folds.values())) < fold.count:
        raise UserError(
            f"DATASETS.FOLDS {fold.count} is too many for the data's {len(groups):,} groups of images"
        )
    splits: dict[str, list[ImageRecord]] = {split: [] for split in SPLITS}
    for number, held in folds.items():
        splits[fold.split_of(int(number))] += held
    return splits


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
