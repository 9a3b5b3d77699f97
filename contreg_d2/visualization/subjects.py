"""Which images to draw, and where in them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, zip_longest

import numpy as np
from tqdm import tqdm

from contreg_d2.data.records import Category, Dataset, ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.evaluation.examples import worst_false_alarms, worst_misses
from contreg_d2.evaluation.parts import Prediction
from contreg_d2.evaluation.splits import JudgedSplit

from .probe import Probe, renumbered


def worst_errors(
    probes: Sequence[Probe], records: Sequence[ImageRecord], categories: Sequence[Category]
) -> dict[ImageRecord, np.ndarray]:
    """The images in which any probe errs, the worst first, each with the centre (x, y) of its worst error.

    A wrong verdict is worse than a wrong box. `categories` are what the records' classes index.
    """
    examples = []
    for probe in probes:
        progress = tqdm(records, desc="finding errors", unit="image", delay=2, leave=False)
        observed = ((record, probe.observe(record)) for record in progress)
        predictions = [
            Prediction(record, replace(seen, found=renumbered(seen.found, categories)))
            for record, seen in observed
        ]
        names = [category.name for category in predictions[0].found.categories]
        judged = JudgedSplit(predictions, probe.rule, names)
        examples += [*worst_misses(judged), *worst_false_alarms(judged)]
    centres: dict[ImageRecord, np.ndarray] = {}
    for example in sorted(examples, key=lambda example: -example.weight):
        centres.setdefault(records[example.image], np.reshape(example.subject.corners, (2, 2)).mean(0))
    return centres


def spread_over_classes(records: Sequence[ImageRecord], count: int) -> list[ImageRecord]:
    """Images of each class in turn, with those that have no boxes as the last class."""
    by_class = defaultdict(list)
    for record in records:
        by_class[(not len(record.classes), *record.classes[:1])].append(record)
    turns = zip_longest(*(by_class[key] for key in sorted(by_class)))
    return [record for record in chain.from_iterable(turns) if record is not None][:count]


def named_images(dataset: Dataset, names: Sequence[str]) -> list[ImageRecord]:
    """The images by these names, from any split: paths inside the data set, or file names or stems."""
    records = list(chain.from_iterable(dataset.splits.values()))
    chosen = []
    for name in names:
        matches = [record for record in records if name in (record.name, record.path.name, record.path.stem)]
        if not matches:
            raise UserError(f"{name}: no such image in {dataset.root}")
        chosen += matches
    return chosen
