"""The runs of a study: the request and the folder of each, and the data that they share."""

import itertools
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from contreg_d2.config.datasets import load_data
from contreg_d2.config.defaults import default_config
from contreg_d2.config.upgrade import version_of
from contreg_d2.data.dataset.fingerprint import Fingerprint, fingerprint
from contreg_d2.data.dataset.splits import OWN, Fold, fold_splits
from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.plugins import require_plugins
from contreg_d2.runs.folder import RunFolder, SavedData
from contreg_d2.runs.upgrade import read_versioned, upgraded_request, write_versioned
from contreg_d2.schema.keys import CONFIG_VERSION, DATA_FOLDERS
from contreg_d2.schema.values import flatten, with_values

logger = logging.getLogger(__name__)

Request = dict[str, Any]  # every config key but OUTPUT_DIR, dotted, as JSON gives it back
_FOLD, _FOLDS = "DATASETS.FOLD", "DATASETS.FOLDS"
_SPLIT_KEYS = ("DATASETS.PATH", "DATASETS.TRAIN", "DATASETS.TEST", "DATASETS.GROUP_PATTERN", _FOLDS)


def as_request(cfg: Mapping[str, Any]) -> Request:
    """A config in the form in which a study stores and compares it."""
    return json.loads(json.dumps({key: value for key, value in flatten(cfg) if key != "OUTPUT_DIR"}))


def as_config(request: Request) -> CfgNode:
    """The config that a request stands for, without an OUTPUT_DIR."""
    require_plugins(request.get("PLUGINS", ()))
    return with_values(default_config(), request)


def registered_sets(request: Request) -> list[str]:
    """The names in Detectron2's `DatasetCatalog` that a request reads."""
    return [*request["DATASETS.TRAIN"], *request["DATASETS.TEST"]]


def read_request(folder: Path) -> Request:
    """The request that is stored beside a run's `folder`."""
    path = folder.with_suffix(".json")
    return upgraded_request(_stored_request(path), path)


def stored_requests(study_folder: Path) -> list[Path]:
    """The file beside the folder of each run that a study has prepared."""
    return sorted(path for stage in ("search", "runs") for path in (study_folder / stage).rglob("seed*.json"))


def first_version(study_folder: Path) -> int:
    """The config version that a study began under."""
    versions = (version_of(_stored_request(path), path) for path in stored_requests(study_folder))
    return min(versions, default=CONFIG_VERSION)


def _stored_request(path: Path) -> Request:
    request = read_versioned(path).get("config")
    if not isinstance(request, dict):
        raise UserError(f"{path}: damaged: it holds no config")
    return request


@dataclass(frozen=True, eq=False)
class Job:
    """One run of a study. The trainer owns `folder`; the request, log and last failure lie beside it."""

    folder: Path
    request: Request

    @property
    def log(self) -> Path:
        """All that its workers printed."""
        return self.folder.with_suffix(".log")

    @property
    def finished(self) -> bool:
        """Whether it has been trained and scored."""
        return RunFolder(self.folder).finished

    @property
    def failure(self) -> str:
        """Why its last attempt failed, or ""."""
        note = self.folder.with_suffix(".error")
        return note.read_text(encoding="utf-8") if note.is_file() and not self.finished else ""

    @property
    def state(self) -> str:
        """One of "finished", "failed", "started" and "to do"."""
        if self.finished:
            return "finished"
        return "failed" if self.failure else "started" if RunFolder(self.folder).log.exists() else "to do"

    def prepare(self, data: SavedData | None = None) -> None:
        """Store for a worker the request, unless it is there already, and the splits. Forget any failure."""
        if not (record := self.folder.with_suffix(".json")).exists():
            write_versioned(record, {"config": self.request})
        RunFolder(self.folder).give_data(data)
        self.folder.with_suffix(".error").unlink(missing_ok=True)

    def record_failure(self, message: str) -> None:
        """Keep `message` for the report."""
        self.folder.with_suffix(".error").write_text(message, encoding="utf-8")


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
        sets = registered_sets(request)
        named = all(name in DatasetCatalog for name in sets) if sets else request["DATASETS.PATH"]
        if absent or not named or not run.saved_fingerprint():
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
            theirs = read_request(run.path)
            if not run.splits.exists() or any(theirs[key] != request[key] for key in _SPLIT_KEYS):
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


class Folders:
    """Gives a request the folder that already holds it, on today's data, or else one that holds nothing."""

    def __init__(self, data: StudyData) -> None:
        self._data, self._warned = data, False
        self._given: set[Path] = set()

    def job(self, parent: Path, request: Request, seed: int) -> Job:
        """The job of `request` with `seed`, in a folder under `parent`."""
        request = request | {"SEED": seed}
        stem = f"seed{seed}"
        for record in sorted([*parent.glob(f"{stem}.json"), *parent.glob(f"{stem}-*.json")]):
            folder = record.with_suffix("")
            same = folder not in self._given and read_request(folder) == request
            if same and not self._is_stale(folder, request):
                break
        else:
            names = itertools.chain([stem], (f"{stem}-{count}" for count in itertools.count(2)))
            folder = next(parent / name for name in names if self._is_free(parent / name))
        self._given.add(folder)
        return Job(folder, request)

    def _is_free(self, folder: Path) -> bool:
        return not (folder in self._given or folder.exists() or folder.with_suffix(".json").exists())

    def _is_stale(self, folder: Path, request: Request) -> bool:
        changed = self._data.changes(RunFolder(folder), request)
        if changed and not self._warned:
            self._warned = True
            logger.warning(
                f"The data's {' and '.join(changed)} have changed since {folder} began. "
                "Such runs stay on disk, but the study leaves them out and trains anew."
            )
        return bool(changed)
