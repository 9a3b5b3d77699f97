"""The final splits: the folder's own, completed where training needs it, or those that a run saved."""

from collections.abc import Container, Mapping
from pathlib import Path

from contreg_d2.data.dataset.groups import Duplicates, group
from contreg_d2.data.dataset.splits import stratified_split
from contreg_d2.data.findings import Findings
from contreg_d2.data.formats.names import in_good_folder
from contreg_d2.data.records import SPLITS, ImageRecord

# Records by the split that the folder puts them in, or None
Stated = dict[str | None, list[ImageRecord]]
_SHARES = {"train": 0.6, "val": 0.2, "test": 0.2}


def complete_splits(
    stated: Stated, duplicates: Duplicates, spare_good: Container[str], findings: Findings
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
        return stratified_split(
            group([*every.values()], duplicates), _SHARES
        ), "made 6:2:2, stratified by class"
    only_good = all(in_good_folder(each.name) and not len(each.boxes) for each in own.get("train", []))
    if "train" in own and only_good and any(len(record.boxes) for record in every.values()):
        origin = "made 6:2:2, stratified by class, because the folder's own train has only good parts"
        return stratified_split(group([*every.values()], duplicates), _SHARES), origin
    origin = "the folder's own"
    if "train" in own and "val" not in own:
        own |= stratified_split(group(own["train"], duplicates), {"train": 0.75, "val": 0.25})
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
