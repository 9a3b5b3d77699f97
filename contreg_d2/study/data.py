"""The data of a study's runs: whether it has changed since they began, and the split that they share."""

import json
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from contreg_d2.config.datasets import load_data
from contreg_d2.data.dataset.fingerprint import Fingerprint, fingerprint
from contreg_d2.data.dataset.splits import OWN, Fold, fold_splits
from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.runs.folder import RunFolder, SavedData
from contreg_d2.schema.keys import DATA_FOLDERS

from .jobs import Request, as_config, read_request, stored_requests

_FOLD, _FOLDS = "DATASETS.FOLD", "DATASETS.FOLDS"
_SPLIT_KEYS = ("DATASETS.PATH", "DATASETS.GROUP_PATTERN", _FOLDS)


class _Reading(NamedTuple):
    names: dict[str, list[str]]
    origin: str
    fingerprint: Fingerprint
    records: list[ImageRecord]


class StudyData:
    """Reads each data set of a study once, and once more for each other split that a run has stored."""

    def __init__(self, study_folder: Path) -> None:
        self._folder = study_folder
        self._readings: dict[str, _Reading] = {}
        self._given: dict[str, SavedData | None] = {}

    def changes(self, run: RunFolder, request: Request) -> list[str]:
        """What is known to differ from the data that `run` read, however it would be split today."""
        # The data may be absent, as when a study was copied from a cluster for its report.
        absent = not all(Path(request.get(key) or "").exists() for key in DATA_FOLDERS)
        if absent or not request["DATASETS.PATH"] or not run.saved_fingerprint():
            return []
        reading = self._as_split_by(run, request)
        return run.data_changes(reading.fingerprint) if reading else ["images"]

    def splits(self, request: Request) -> SavedData | None:
        """The splits for a new run: those of the study's earlier runs on the same images, or else today's."""
        if (key := _source(request)) not in self._given:
            try:
                self._given[key] = self._shared_splits(request)
            except UserError:  # the run itself reports it, and stops no other
                self._given[key] = None
        return self._given[key]

    def _shared_splits(self, request: Request) -> SavedData:
        earlier = self._earlier(request)
        if same_fold := [run for fold, run, _ in earlier if fold == request[_FOLD]]:
            return same_fold[0].saved_data()
        reading = earlier[0][2] if earlier else self._read(request | {_FOLD: 0})
        if not request[_FOLDS]:
            return SavedData(reading.names, {})
        known: dict[str, int] = {}
        for fold, _, (names, *_) in reversed(earlier):
            known |= dict.fromkeys(names["test"], fold) | dict.fromkeys(
                names["val"], (fold + 1) % request[_FOLDS]
            )
        return SavedData(
            _names(fold_splits(reading.records, Fold(request[_FOLD], request[_FOLDS]), known)), {}
        )

    def _earlier(self, request: Request) -> list[tuple[int, RunFolder, _Reading]]:
        """The runs that began on today's images, with their folds. Those on today's labels, if any did."""
        runs, on_these_labels = [], []
        for record in stored_requests(self._folder):
            run = RunFolder(record.with_suffix(""))
            theirs = {_FOLD: 0, _FOLDS: 0} | read_request(run.path)
            if not run.splits.exists() or any(theirs.get(key) != request[key] for key in _SPLIT_KEYS):
                continue
            if reading := self._as_split_by(run, request | {_FOLD: theirs[_FOLD]}):
                runs.append((theirs[_FOLD], run, reading))
                if not {"images", "labels"} & set(run.data_changes(reading.fingerprint)):
                    on_these_labels.append(runs[-1])
        return on_these_labels or runs

    def _as_split_by(self, run: RunFolder, request: Request) -> _Reading | None:
        """Today's data in the splits of `run`. None if images came or went, or the user has moved some."""
        today, saved = self._read(request | {_FOLD: 0}), run.saved_data()
        if not saved.splits or (not run.data_changes(today.fingerprint) and saved.splits == today.names):
            return today
        now, then = (
            {name: split for split in own for name in own[split]} for own in (today.names, saved.splits)
        )
        # The user's own splits must agree. Where val was set aside from train, only test is the user's.
        own = {"val", "test"} if today.origin == OWN else {"test"} if today.origin.startswith(OWN) else set()
        if any(name not in then or {now[name]} & own != {then[name]} & own for name in now):
            return None
        try:
            return self._read(request, saved)
        except UserError:
            return None

    def _read(self, request: Request, saved: SavedData | None = None) -> _Reading:
        if (key := _source(request) + json.dumps(saved)) not in self._readings:
            dataset = load_data(as_config(request), *(saved or (None, None)), quiet=True, training=True)
            records = [replace(record, signature=None) for record in chain(*dataset.splits.values())]
            names, origin = _names(dataset.splits), dataset.split_origin
            self._readings[key] = _Reading(names, origin, fingerprint(dataset), records)
        return self._readings[key]


def _source(request: Request) -> str:
    """The part of a request that decides what is read."""
    keys = [
        key for key in sorted(request) if key.startswith("DATASETS.") and key != "DATASETS.TRAIN_FRACTION"
    ]
    return json.dumps([request[key] for key in keys])


def _names(splits: dict[str, list[ImageRecord]]) -> dict[str, list[str]]:
    return {split: sorted(record.name for record in records) for split, records in splits.items()}
