"""Cross-validation: the labelled images dealt to folds, which take turns as test and val."""

from collections.abc import Iterable
from dataclasses import dataclass

from contreg_d2.data.dataset.groups import Duplicates, group
from contreg_d2.data.dataset.splits import stratified_split
from contreg_d2.data.records import SPLITS, ImageRecord
from contreg_d2.errors import UserError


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


def fold_splits(
    records: Iterable[ImageRecord], duplicates: Duplicates, fold: Fold
) -> dict[str, list[ImageRecord]]:
    """The splits of one turn. The folds are stratified by class, and no group of duplicates is parted."""
    groups = group([*{record.name: record for record in records}.values()], duplicates)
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
