"""Which images to draw."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, zip_longest

from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.errors import UserError


def spread_over_classes(records: Sequence[ImageRecord], count: int) -> list[ImageRecord]:
    """Images of each class in turn, with those that have no boxes as the last class."""
    by_class = defaultdict(list)
    for record in records:
        by_class[(not len(record.classes), *record.classes[:1])].append(record)
    turns = zip_longest(*(by_class[key] for key in sorted(by_class)))
    return [record for record in chain.from_iterable(turns) if record is not None][:count]


def named_images(dataset: Dataset, names: Sequence[str]) -> list[ImageRecord]:
    """A name is a path inside the data set, a file name, or one without its extension."""
    records = list(chain.from_iterable(dataset.splits.values()))
    chosen = []
    for name in names:
        matches = [record for record in records if name in (record.name, record.path.name, record.path.stem)]
        if not matches:
            raise UserError(f"{name}: no such image in {dataset.root}")
        chosen += matches
    return chosen
