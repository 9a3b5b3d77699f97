"""The splits of a data set: the folder's own, those made here, folds, or those that a run saved."""

import hashlib
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, TypeVar

from scipy.cluster.hierarchy import DisjointSet

from contreg_d2.data.dataset.groups import by_part, defective_as_a_whole, note_leaks, with_parts
from contreg_d2.data.findings import Findings, Malformed
from contreg_d2.data.formats.names import (
    IMAGE_FOLDERS,
    folders,
    in_good_folder,
    natural,
    split_named,
    split_of_folder,
    stem,
)
from contreg_d2.data.formats.registry import Entry, Labels
from contreg_d2.data.formats.tree import Tree
from contreg_d2.data.records import SPLITS, ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.runtime.imaging.images import IMAGE_SUFFIXES

Part = list[ImageRecord]  # its shots
# Records by the split that the folder puts them in, or None
Stated = dict[str | None, list[ImageRecord]]
Listed = dict[str, list[str | None]]  # the splits of each image that a list or data.yaml names
Place = TypeVar("Place", str, int)  # a split or a fold
OWN = "the folder's own"
FIFTHS = ("train", "train", "train", "val", "test")
_QUARTERS = ("train", "train", "train", "val")
_PLENTY = 200  # good parts, from which some can be spared for a test without defects
_ENOUGH = 20  # good parts in val, up to which chance may not cut its share
_BURST = 5  # the most parts in a burst, and the longest pause within it, in steps between two shots
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,30})([^0-9]*)", re.DOTALL)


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


def listed_splits(tree: Tree, labels: Labels, findings: Findings) -> Listed:
    """What the folder's list files or data.yaml say."""
    labelled = {entry.image for entry in labels.entries}
    sources = labels.split_sources or _list_files(tree, {entry.source for entry in labels.entries})
    held: dict[str, set[str]] = {split: set() for split in (*SPLITS, "trainval")}
    for split, places in sources.items():
        for place in places:
            if place.lower().endswith(".txt"):
                is_union = split == "train" and "trainval" in stem(place).lower()
                held["trainval" if is_union else split] |= _read_list(place, split, tree, labelled, findings)
            else:
                held[split] |= {image for image in tree.images if image.startswith(posixpath.join(place, ""))}
    held["train"] = held["train"] or held["trainval"] - held["val"]
    listed: Listed = defaultdict(list)
    for split in SPLITS:
        for image in held[split]:
            listed[image].append(split)
    return listed


def with_own_splits(entries: list[Entry], listed: Listed, findings: Findings) -> list[Entry]:
    """The entries, each with the split that a list, its label or its folder states, or twice for two."""
    if listed:
        filled = {split for splits in listed.values() for split in splits}
        # Where data.yaml says `valid` and the folder is `val`, that folder is the split.
        for entry in (entry for entry in entries if entry.image not in listed):
            split = split_of_folder(entry.image, strict=True)
            if split and (split not in filled or (in_good_folder(entry.image) and not entry.source)):
                findings.note(
                    f"images that no list or path names, put in {split} by their folder", entry.image
                )
                listed[entry.image] = [split]
        return [replace(entry, split=split) for entry in entries for split in listed.get(entry.image, [None])]
    if any(entry.split for entry in entries):
        return [e if e.source else replace(e, split=split_of_folder(e.image, strict=True)) for e in entries]
    # `pcb_test` beside `pcb_train` is a split, but `salt_spray_test` alone is just a folder.
    for strict in (False, True):
        splits = [split_of_folder(e.image, strict) or split_of_folder(e.source, strict) for e in entries]
        if "train" in splits:
            break
    return [replace(entry, split=split) for entry, split in zip(entries, splits, strict=True)]


def _list_files(tree: Tree, label_files: set[str]) -> dict[str, list[str]]:
    sources = defaultdict(list)
    for file in tree.ending(".txt"):
        other_voc_task = folders(file)[-2:-1] == ["imagesets"] and folders(file)[-1] != "main"
        if file not in label_files and not other_voc_task and (split := split_named(stem(file), strict=True)):
            sources[split].append(file)
    return sources


def _read_list(file: str, split: str, tree: Tree, labelled: set[str], findings: Findings) -> set[str]:
    images = set()
    with findings.reading(file):
        for number, line in tree.read_lines(file):
            with findings.reading(file, number):
                # Some lists follow each image with its label file or a flag.
                spellings = (line.strip('"'), line.split()[0])
                found = (tree.image_named(spelling, file, split, labelled) for spelling in spellings)
                if image := next(filter(None, found), None):
                    images.add(image)
                elif not line.startswith("#"):
                    raise Malformed(f"the image {line[:200]} is missing")
    return images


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
    needs_boxes: bool,
) -> tuple[dict[str, list[ImageRecord]], str]:
    """The records of each split, with their parts, and the splits' origin in words.

    Args:
        stated: the records of the folder `root`, with their signatures.
        digests: a digest of the pixels for each image name.
        spare_good: the names of good parts that join train if they are in no split.
        saved: image names by split, which take the place of any other assignment.
        needs_boxes: whether train must have defects. If not, val must have good parts.
    """
    stated = with_parts(stated, digests, group_pattern, findings)
    if saved is not None:
        splits, origin = _restore(stated, saved, root, findings), "saved with the run"
    else:
        splits, origin = _complete(stated, spare_good, findings, needs_boxes)
        if fold:
            if any(stated.keys()):
                findings.note("cross-validation ignores the folder's own splits")
            splits = fold_splits(chain(*splits.values()), fold)
            origin = f"fold {fold.index} of {fold.count}, by parts"
        elif not needs_boxes:
            splits = _with_good_in_val(splits, findings)
    splits = {split: splits.get(split, []) for split in SPLITS}
    note_leaks(splits, findings)
    return splits, origin


def _complete(
    stated: Stated, spare_good: Container[str], findings: Findings, needs_boxes: bool
) -> tuple[dict[str, list[ImageRecord]], str]:
    """The folder's own splits, with those that training needs added, and their origin in words."""
    own = {split: stated[split] for split in SPLITS if split in stated}
    rest = stated.get(None, [])
    if "train" not in own and rest:
        own["train"], rest = rest, []
    spare = [record for record in rest if record.name in spare_good]
    for record in rest:
        fate = "good parts added to train" if record.name in spare_good else "images left out"
        findings.note(f"{fate} because they are in none of the folder's splits", record.name)
    every = {record.name: record for records in [*own.values(), spare] for record in records}
    defects = any(len(record.boxes) for record in every.values())
    if len(own) == 1 and not (needs_boxes or defects) and len(by_part(every.values())) < _PLENTY:
        return deal(every.values(), _QUARTERS), "made 3:1 by parts, with none to spare for test"
    if len(own) == 1:
        return deal(every.values()), "made 6:2:2 by parts"
    only_good = all(in_good_folder(each.name) and not len(each.boxes) for each in own.get("train", []))
    if needs_boxes and "train" in own and only_good and defects:
        origin = "made 6:2:2 by parts, because the folder's own train has only good parts"
        return deal(every.values()), origin
    origin = OWN
    if "train" in own and "val" not in own:
        own |= deal(own["train"], _QUARTERS)
        origin += ", with a quarter of train set aside as val"
    return own | {"train": own.get("train", []) + spare}, origin


def _with_good_in_val(
    splits: dict[str, list[ImageRecord]], findings: Findings
) -> dict[str, list[ImageRecord]]:
    """Good parts in val set the threshold. If it has none, it gets a quarter of those in train."""
    train, val = splits.get("train", []), splits.get("val", [])
    if any(not len(record.boxes) for record in val):
        return splits
    good = [record for record in train if not len(record.boxes)]
    if len(by_part(good)) == 1 and good[1:]:
        findings.note(
            "all good images of train look like one part; val gets some even so, but new parts may be "
            "stopped more often than these"
        )
        good = [replace(record, part="") for record in good]
    if not (moved := {record.name for record in deal(good, _QUARTERS)["val"]}):
        return splits
    findings.note("val had no good parts, and gets a quarter of those in train")
    val = val + [record for record in good if record.name in moved]
    return splits | {"train": [record for record in train if record.name not in moved], "val": val}


def _restore(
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


def fold_splits(
    records: Iterable[ImageRecord], fold: Fold, known: Mapping[str, int] | None = None
) -> dict[str, list[ImageRecord]]:
    """The splits of one turn. No part is in two folds, and new parts move no old ones, as with `deal`.

    Args:
        known: the fold of each image in those folds that earlier runs used. They are kept as they are.
    """
    parts, known = by_part(records), known or {}
    if len(parts) < fold.count:
        raise UserError(f"DATASETS.FOLDS {fold.count} is too many for the data's {len(parts):,} parts")
    numbers = _folds(parts, range(fold.count))
    used = set(known.values())
    if any(known.get(name) != (number if number in used else None) for name, number in numbers.items()):
        rest = by_part(record for record in chain(*parts) if record.name not in known)
        unused = [number for number in range(fold.count) if number not in used]
        numbers = {**known, **_folds(rest, unused or range(fold.count))}
    splits: dict[str, list[ImageRecord]] = {split: [] for split in SPLITS}
    for record in chain(*parts):
        splits[fold.split_of(numbers[record.name])].append(record)
    return splits


def deal(records: Iterable[ImageRecord], slots: Sequence[str] = FIFTHS) -> dict[str, list[ImageRecord]]:
    """Whole parts to splits, each of which gets its share of `slots`.

    A part's name alone decides, so new parts move no old ones. Only where that leaves train without a
    class or most of the large parts, or a split with hardly any defective or good parts, are parts moved.
    """
    parts, splits = by_part(records), list(dict.fromkeys(slots))
    defective, classes = _with_defects(parts)
    good = set(range(len(parts))) - defective
    needs = [_Need(own, {"train"}) for own in classes]
    needs.insert(max(1, len(defective) - 1), _Need(defective, {"val"}))  # no run can do without
    if all(defective_as_a_whole(record) for record in chain(*parts) if len(record.boxes)):
        # Without boxes, it is the good parts that a model learns from, and that set its threshold.
        due = min(_ENOUGH, max(1, len(good) // len(slots)))
        needs[:0] = [_Need(good, {"train"}, (len(good) + 1) // 2), _Need(good, {"val"}, due)]
    needs += [_Need(defective, {split}) for split in splits]
    needs += [
        _Need(kind, {split}, len(kind) * slots.count(split) // (3 * len(slots)))  # a third of its due
        for kind in (defective, good)
        for split in splits
    ]
    least = max(8, sum(map(len, parts)) / 25)  # a few such parts, dealt badly, would starve train
    large = {index for index, part in enumerate(parts) if len(part) >= least}
    needs.append(_Need(large, {"train"}, (len(large) + 1) // 2))
    needs += [_Need(range(len(parts)), {split}) for split in splits]
    dealt: dict[str, list[ImageRecord]] = {split: [] for split in splits}
    for part, place in zip(parts, _places(parts, slots, needs), strict=True):
        dealt[place] += part
    return dealt


class _Need(NamedTuple):
    """At least `least` of the parts with these indices should lie in `places`."""

    parts: Collection[int]
    places: Collection[Any]
    least: int = 1


def _folds(parts: list[Part], numbers: Sequence[int]) -> dict[str, int]:
    """One of `numbers` for each image, by name."""
    defective, classes = _with_defects(parts)
    needs = [_Need(kind, {number}) for kind in (range(len(parts)), defective) for number in numbers]
    for held_out in zip(numbers, [*numbers[1:], numbers[0]], strict=True):
        needs += [_Need(own, set(numbers) - set(held_out)) for own in classes]
    places = _places(parts, numbers, needs)
    return {record.name: place for part, place in zip(parts, places, strict=True) for record in part}


def _with_defects(parts: list[Part]) -> tuple[set[int], list[set[int]]]:
    """The indices of the defective parts, and of those with each class."""
    classes = defaultdict(set)
    for index, part in enumerate(parts):
        for record in part:
            for label in record.classes[~record.crowd | defective_as_a_whole(record)].tolist():
                classes[label].add(index)
    return set().union(*classes.values()), [classes[label] for label in sorted(classes)]


def _places(parts: list[Part], slots: Sequence[Place], needs: list[_Need]) -> list[Place]:
    """One of `slots` for each part. Parts are moved to meet each need that breaks no earlier one."""
    keys = [_key(part[0].part or part[0].name) for part in parts]
    places = [slots[_slot(keys[first], len(slots))] for first in _first_of_burst(parts)]
    counts: list[int] = []  # for each need so far, the parts that meet it

    def move(index: int, place: Place) -> bool:
        after = [
            count + (index in need.parts) * ((place in need.places) - (places[index] in need.places))
            for need, count in zip(needs, counts, strict=False)
        ]
        if any(new < min(old, need.least) for need, old, new in zip(needs, counts, after, strict=False)):
            return False
        places[index], counts[:] = place, after
        return True

    for need in needs:
        counts.append(sum(places[index] in need.places for index in need.parts))
        if counts[-1] < need.least:
            # From train if it can spare one, and the first by name, which later parts do not change.
            for index in sorted(
                need.parts, key=lambda index: (places[index] != "train", natural(keys[index]))
            ):
                if counts[-1] < need.least and places[index] not in need.places:
                    any(move(index, place) for place in sorted(need.places))
    return places


def _first_of_burst(parts: list[Part]) -> list[int]:
    """For each part, the index of the first that was shot in the same moment. They may be sides of one part.

    That shows only where names end in a clock or a free-running counter, so that a part's shots are many
    numbers apart. A long chain of parts is a line at work, and no burst.
    """
    stems = ([_LAST_NUMBER.fullmatch(stem(record.name)) for record in part] for part in parts)
    times = [sorted(int(match[2]) for match in own if match) for own in stems]
    steps = [median(b - a for a, b in pairwise(own)) if len(own) > 2 else 0 for own in times]
    bursts = DisjointSet(range(len(parts)))
    shots = sorted((time, index) for index, own in enumerate(times) for time in own)
    for (before, first), (after, second) in pairwise(shots):
        step = max(steps[first], steps[second])
        if step > _BURST and 0 < after - before <= _BURST * step:
            bursts.merge(first, second)
    short = (own for own in bursts.subsets() if len(own) <= _BURST)
    firsts = {index: min(own, key=times.__getitem__) for own in short for index in own}
    return [firsts.get(index, index) for index in range(len(parts))]


def _key(name: str) -> str:
    """A name without its image suffix and folders such as `images`, which change with the label format."""
    *folders, file = name.split("/")
    kept = [
        each for each in folders if each.lower() not in IMAGE_FOLDERS and not split_named(each, strict=True)
    ]
    return "/".join([*kept, stem(file) if file.lower().endswith(IMAGE_SUFFIXES) else file])


def _slot(key: str, count: int) -> int:
    """A number below `count`, as if by chance. `count` keys with serial numbers in a row get one each."""
    before, digits, after = match.groups() if (match := _LAST_NUMBER.fullmatch(key)) else (key, "0", "")
    block, position = divmod(int(digits), count)
    return sorted(range(count), key=lambda slot: name_hash(f"{before}/{block}/{after}/{slot}"))[position]


def train_subset(records: list[ImageRecord], fraction: float, seed: int) -> list[ImageRecord]:
    """A stratified share of `records`, in their order. For one seed, a smaller share lies in a larger."""
    if not 0 < fraction <= 1:
        raise UserError(f"DATASETS.TRAIN_FRACTION must be above 0 and at most 1, not {fraction}")
    # One ranking serves every fraction: an image of each class, then all classes at an even pace.
    rank = {}
    for stratum in _strata(records, seed):
        for index, record in enumerate(stratum):
            pace = (index + 0.5) / len(stratum) if index else 0
            rank[record] = (pace, not len(record.boxes), _shuffled(record, seed))
    chosen = set(sorted(records, key=rank.__getitem__)[: max(1, round(fraction * len(records)))])
    return [record for record in records if record in chosen]


def _strata(records: list[ImageRecord], seed: int) -> list[list[ImageRecord]]:
    """The records by their rarest class, shuffled. Those without boxes are one more stratum."""
    frequency = Counter(label for record in records for label in set(record.classes.tolist()))
    strata = defaultdict(list)
    for record in sorted(records, key=lambda record: _shuffled(record, seed)):
        rarest = min(((frequency[label], label) for label in record.classes.tolist()), default=None)
        strata[rarest].append(record)
    return list(strata.values())


def _shuffled(record: ImageRecord, seed: int) -> tuple[bytes, str]:
    """A sort key from the file's stem, so that exporting to another layout keeps the order."""
    return name_hash(f"{seed}/{stem(record.name)}"), record.name


def name_hash(text: str) -> bytes:
    """A sort key that is as good as chance, and the same on every machine."""
    return hashlib.sha256(os.fsencode(text)).digest()
